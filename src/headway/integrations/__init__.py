"""headway inside other frameworks. Each module imports its framework, and this package imports none of them."""
