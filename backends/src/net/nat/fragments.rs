//! IPv4 fragments, for datagrams that are longer than a frame.

use bytes::Bytes;
use smoltcp::wire::{IPV4_HEADER_LEN, Ipv4Packet};

use super::addresses::MTU;
use crate::host;

/// Joins one datagram at a time. The guest is our only neighbour, and sends fragments in order.
#[derive(Default)]
pub struct Reassembler {
    /// The first fragment's header, and the payload so far.
    partial: Vec<u8>,
}

impl Reassembler {
    /// Takes an IP packet, and returns a whole one with an intact header if there now is one.
    pub fn add(&mut self, packet: Bytes) -> Option<Bytes> {
        let ip = Ipv4Packet::new_checked(&packet).ok()?;
        if ip.version() != 4 || !ip.verify_checksum() {
            return None;
        }
        match (ip.frag_offset(), ip.more_frags()) {
            (0, false) => return Some(packet),
            (0, true) => self.partial = packet[..ip.total_len().into()].to_vec(),
            (offset, _) => {
                let first = Ipv4Packet::new_checked(&self.partial).ok()?;
                let end = usize::from(first.header_len()) + usize::from(offset);
                if first.get_key() != ip.get_key() || end != self.partial.len() {
                    return None;
                }
                self.partial.extend_from_slice(ip.payload());
            }
        }
        if ip.more_frags() {
            return None;
        }
        let mut whole = Ipv4Packet::new_unchecked(std::mem::take(&mut self.partial));
        whole.set_total_len(whole.as_ref().len().try_into().ok()?);
        whole.set_more_frags(false);
        whole.fill_checksum();
        Some(whole.into_inner().into())
    }
}

/// Passes on one of our own packets, in parts that fit a frame.
pub fn split(packet: &[u8], mut send: impl FnMut(&[u8])) {
    /// A multiple of 8, as offsets must be.
    const PART_BYTES: usize = (MTU - IPV4_HEADER_LEN) / 8 * 8;
    if packet.len() <= MTU {
        return send(packet);
    }
    let (header, payload) = packet.split_at(IPV4_HEADER_LEN);
    let ident = host::random() as u16;
    for (offset, part) in (0..).step_by(PART_BYTES).zip(payload.chunks(PART_BYTES)) {
        let mut fragment = Ipv4Packet::new_unchecked([header, part].concat());
        fragment.set_total_len((IPV4_HEADER_LEN + part.len()) as u16);
        fragment.set_ident(ident);
        fragment.set_dont_frag(false);
        fragment.set_more_frags(offset + part.len() < payload.len());
        fragment.set_frag_offset(offset as u16);
        fragment.fill_checksum();
        send(fragment.as_ref());
    }
}
