"""Array libraries: namespaces, where a call runs, control flow, linear algebra and derivative rules."""
