"""Sets a provider that prints spans as JSON: in batches, or with SPANS_AT_ONCE as they end."""

import os

from opentelemetry import baggage, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SimpleSpanProcessor

from ops.core.declare import op

exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
provider = TracerProvider()
if os.environ.get("SPANS_AT_ONCE"):
    provider.add_span_processor(SimpleSpanProcessor(exporter))
else:
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=10**8))
trace.set_tracer_provider(provider)


@op("Traced(X) -> Y", example=[1.0], work=lambda x: 10**10)
def traced(x):
    """X + 1, on a thread and in a span of its own."""
    with trace.get_tracer("plug-in").start_as_current_span("kernel", attributes=dict(baggage.get_all())):
        return x + 1
