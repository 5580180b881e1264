"""An OpenAI-compatible server over `Engine.submit`. It needs the extra `serve`."""
