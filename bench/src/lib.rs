//! Normalized performance per epoch length.
