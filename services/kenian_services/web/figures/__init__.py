"""The figures of results, each defined once. Only `render` imports matplotlib."""
