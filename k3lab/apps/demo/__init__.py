"""The demo: ask a model about a picture, and see inside it. Start at `page`, the one module that needs Gradio."""
