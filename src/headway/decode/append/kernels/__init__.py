"""Device code that puts other libraries' arguments in headway's form."""
