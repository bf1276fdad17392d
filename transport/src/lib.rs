//! The channel between replicas: framing, batching and authentication.
