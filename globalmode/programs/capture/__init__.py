"""Recording a call: its ops (`recorder`), what its Python read (`tracer`, `state`) and its data (`trees`)."""
