//! Tests of the machine through its public interface.

mod booting;
mod boundary;
mod builtin;
mod epochs;
mod fuzz;
mod images;
mod puppet;
mod refusals;
