"""Between a request and the C++ client."""
