//! The commands that run no machine of their own.

pub mod bench;
pub mod control;
pub mod doctor;
pub mod tools;
