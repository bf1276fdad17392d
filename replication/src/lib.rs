//! Rules P1 to P7, the gate and failure detection, as state machines.
