"""The machinery of `HttpTransport`."""
