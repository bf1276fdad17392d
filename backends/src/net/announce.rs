//! Tells the network that a MAC address has moved.

use bytes::Bytes;

pub(super) const ETHERTYPE_RARP: u16 = 0x8035;
/// Ethernet and IPv4, the lengths of their addresses, and "request reverse" (RFC 903).
const RARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 3];
const MIN_FRAME_BYTES: usize = 60;

/// The frames to send after a takeover, so that switches learn the guest's new port. A reverse
/// ARP request is a broadcast that needs none of the guest's IP addresses, which we do not know.
pub fn announcement(mac: [u8; 6]) -> Vec<Bytes> {
    let header = [&[0xff; 6][..], &mac, &ETHERTYPE_RARP.to_be_bytes()].concat();
    let unknown_ip = [0; 4];
    let mut frame = [&header[..], &RARP_REQUEST, &mac, &unknown_ip, &mac, &unknown_ip].concat();
    frame.resize(MIN_FRAME_BYTES, 0);
    vec![frame.into()]
}
