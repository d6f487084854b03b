"""What a remote caller imports: the client and the tensor wire format."""

__version__ = "0.1.0"
