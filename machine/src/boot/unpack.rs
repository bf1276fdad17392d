//! Unpacks a bzImage's payload, whose last four bytes give its unpacked size.

use std::borrow::Cow;
use std::error::Error;
use std::io::Read;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::elf;
use crate::KernelError;
use crate::error::mib;

/// Distributions' kernels unpack to less than 100 MiB.
const MAX_UNPACKED_BYTES: u64 = 512 << 20;
const LZ4_LEGACY_MAGIC: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];

/// Fills its second argument exactly, from a payload that still ends in its size.
type Decoder = fn(&[u8], &mut [u8]) -> Result<(), Box<dyn Error>>;

/// Every format that Linux's build offers: its name, its magic, and our decoder if we have one.
const FORMATS: [(&str, &[u8], Option<Decoder>); 7] = [
    ("gzip", b"\x1f\x8b", Some(gzip)),
    ("xz", b"\xfd7zXZ\0", Some(xz)),
    ("lz4", &LZ4_LEGACY_MAGIC, Some(lz4)),
    ("zstd", b"\x28\xb5\x2f\xfd", Some(zstd)),
    ("bzip2", b"BZh", None),
    ("lzma", b"\x5d\0\0", None),
    ("lzo", b"\x89LZO", None),
];

const WRONG_SIZE: &str = "it has another size than it says";

pub(super) fn is_compressed(file: &[u8]) -> bool {
    FORMATS.iter().any(|(_, magic, _)| file.starts_with(magic))
}

pub(super) fn unpack(payload: &[u8]) -> Result<Cow<'_, [u8]>, KernelError> {
    if payload.starts_with(elf::MAGIC) {
        return Ok(Cow::Borrowed(payload));
    }
    let format = FORMATS.iter().find(|(_, magic, _)| payload.starts_with(magic));
    let (Some(&(name, _, decoder)), Some(size)) = (format, payload.last_chunk()) else {
        return Err(KernelError::Compression("an unknown method"));
    };
    let decoder = decoder.ok_or(KernelError::Compression(name))?;
    let size = u64::from(u32::from_le_bytes(*size));
    if size > MAX_UNPACKED_BYTES {
        let (mib, limit_mib) = (mib(size), mib(MAX_UNPACKED_BYTES));
        return Err(KernelError::UnpacksTooBig { mib, limit_mib });
    }
    let mut image = vec![0; size as usize];
    decoder(payload, &mut image).map_err(|error| {
        let why = error.to_string().replace('\n', " ");
        KernelError::Damaged(format!("its {name} payload does not unpack ({why})"))
    })?;
    Ok(Cow::Owned(image))
}

/// Reads to the end of the stream, where a decoder verifies its checksum.
fn read_all(mut stream: impl Read, image: &mut [u8]) -> Result<(), Box<dyn Error>> {
    stream.read_exact(image)?;
    if stream.read(&mut [0])? == 0 { Ok(()) } else { Err(WRONG_SIZE.into()) }
}

fn gzip(payload: &[u8], image: &mut [u8]) -> Result<(), Box<dyn Error>> {
    read_all(flate2::bufread::GzDecoder::new(payload), image)
}

fn xz(payload: &[u8], image: &mut [u8]) -> Result<(), Box<dyn Error>> {
    let dictionary_kib = (MAX_UNPACKED_BYTES >> 10) as u32;
    read_all(lzma_rust2::XzReader::new_mem_limit(payload, false, dictionary_kib), image)
}

fn zstd(mut payload: &[u8], image: &mut [u8]) -> Result<(), Box<dyn Error>> {
    // Driven by hand: the streaming decoder would buffer as large a window as the frame names.
    let mut decoder = FrameDecoder::new();
    decoder.init(&mut payload)?;
    if !decoder.decode_blocks(&mut payload, BlockDecodingStrategy::UptoBytes(image.len() + 1))? {
        return Err(WRONG_SIZE.into());
    }
    read_all(&mut decoder, image)?;
    match decoder.get_checksum_from_data() {
        stored @ Some(_) if stored != decoder.get_calculated_checksum() => {
            Err("its checksum is wrong".into())
        }
        _ => Ok(()),
    }
}

/// The legacy frame is its magic and then blocks, each after its packed length.
fn lz4(mut payload: &[u8], image: &mut [u8]) -> Result<(), Box<dyn Error>> {
    let mut filled = 0;
    while let Some((word, rest)) = payload.split_first_chunk().filter(|(_, rest)| !rest.is_empty())
    {
        payload = rest;
        if *word != LZ4_LEGACY_MAGIC {
            let length = u32::from_le_bytes(*word) as usize;
            let block = payload.split_off(..length).ok_or("a block runs past its end")?;
            filled += lz4_flex::block::decompress_into(block, &mut image[filled..])?;
        }
    }
    if filled == image.len() { Ok(()) } else { Err(WRONG_SIZE.into()) }
}
