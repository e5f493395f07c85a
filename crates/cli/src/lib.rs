//! Shows what a model's KV cache holds and moves it at wire speed.
