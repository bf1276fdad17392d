//! Buffers for a disk's data, which start on a page of the host's memory as `O_DIRECT` needs.

use bytes::Bytes;

pub const ALIGNMENT: usize = 4096;

/// What `fill` appends to a vector. It must append no more than `length` bytes, or they may move.
pub fn filled<E>(
    length: usize,
    fill: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
) -> Result<Bytes, E> {
    let mut buffer = Vec::<u8>::with_capacity(length + ALIGNMENT);
    let padding = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    buffer.resize(padding, 0);
    fill(&mut buffer)?;
    Ok(Bytes::from(buffer).slice(padding..))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn data_of_any_length_starts_on_a_page() {
        for length in [1, 512, ALIGNMENT, 1 << 20] {
            let data = vec![7; length];
            let copy = filled(length, |buffer| buffer.write_all(&data)).unwrap();
            assert!(copy == data && copy.as_ptr().addr().is_multiple_of(ALIGNMENT));
        }
    }
}
