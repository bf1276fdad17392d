//! What the host does: disks, networks, arbiters and fences.
