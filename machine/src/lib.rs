//! The machine as a pure function: boots a guest and runs it an epoch at a time.
