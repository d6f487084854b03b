// What the user has changed on a page, kept for this tab so that Back and a reload find it again.

import { ROOT } from "./api.js";

const itemOf = (name) => `opserve draft ${ROOT.pathname} ${name}`;

export const recall = (name) => JSON.parse(sessionStorage.getItem(itemOf(name)));

export function remember(name, value) {
  try {
    sessionStorage.setItem(itemOf(name), JSON.stringify(value));
  } catch {
    // It is too large to keep, and an older draft must not come back in its place.
    sessionStorage.removeItem(itemOf(name));
  }
}
