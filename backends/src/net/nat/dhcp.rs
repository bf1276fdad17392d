//! A DHCP server with one address to give (RFC 2131).

use std::net::Ipv4Addr;

use smoltcp::wire::{DhcpMessageType, DhcpPacket, DhcpRepr};

use super::addresses::{GATEWAY, GUEST, NAME_SERVER, NETMASK};

const LEASE_SECONDS: u32 = 24 * 60 * 60;
/// Some clients ignore a message that is shorter than BOOTP's.
const MIN_MESSAGE_BYTES: usize = 300;

/// The reply to a client's message, and the address to send it to.
pub fn answer(message: &[u8]) -> Option<(Ipv4Addr, Vec<u8>)> {
    let packet = DhcpPacket::new_checked(message).ok()?;
    let request = DhcpRepr::parse(&packet).ok()?;
    let wanted = request.requested_ip.unwrap_or(request.client_ip);
    let (message_type, leases) = match request.message_type {
        DhcpMessageType::Discover => (DhcpMessageType::Offer, true),
        DhcpMessageType::Request if wanted == GUEST => (DhcpMessageType::Ack, true),
        DhcpMessageType::Request => (DhcpMessageType::Nak, false),
        DhcpMessageType::Inform => (DhcpMessageType::Ack, false),
        _ => return None,
    };
    let configures = message_type != DhcpMessageType::Nak;
    let reply = DhcpRepr {
        message_type,
        secs: 0,
        your_ip: if leases { GUEST } else { Ipv4Addr::UNSPECIFIED },
        server_ip: GATEWAY,
        server_identifier: Some(GATEWAY),
        router: configures.then_some(GATEWAY),
        subnet_mask: configures.then_some(NETMASK),
        dns_servers: configures.then(|| [NAME_SERVER].into_iter().collect()),
        lease_duration: leases.then_some(LEASE_SECONDS),
        renew_duration: None,
        rebind_duration: None,
        requested_ip: None,
        parameter_request_list: None,
        max_size: None,
        additional_options: &[],
        ..request
    };
    let mut bytes = vec![0; reply.buffer_len().max(MIN_MESSAGE_BYTES)];
    reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).ok()?;
    let has_address = configures && request.client_ip == GUEST;
    Some((if has_address { GUEST } else { Ipv4Addr::BROADCAST }, bytes))
}
