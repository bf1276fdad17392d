//! The network's fixed addresses, and where on the host each of the guest's destinations leads.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

use smoltcp::wire::EthernetAddress;

use crate::host;

pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
pub const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x52, 0x55, 10, 0, 2, 2]);
pub const MTU: usize = 1500;
const DNS_PORT: u16 = 53;
/// How the guest appears on the host's loopback. Services that trust 127.0.0.1 do not trust this
/// address, and neither does a replica's channel that has no key.
const GUEST_ON_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 2, 15);
const MAX_RESOLV_CONF_BYTES: usize = 64 << 10;

/// The two ends of a connection or flow, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

/// The two ends of the host's socket for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

/// `None` for a destination that the guest may not reach.
pub fn route(remote: SocketAddrV4, resolver: Option<SocketAddr>) -> Option<Route> {
    let to = match (*remote.ip(), remote.port()) {
        (GATEWAY, port) => {
            let (from, to) = ((GUEST_ON_LOOPBACK, 0).into(), (Ipv4Addr::LOCALHOST, port).into());
            return Some(Route { from, to });
        }
        (NAME_SERVER, DNS_PORT) => resolver.unwrap_or_else(host_resolver),
        // Link-local addresses are not routed, and on a cloud host one serves its credentials.
        (ip, _) if ip & NETMASK == GUEST & NETMASK || ip.is_link_local() || !is_unicast(ip) => {
            return None;
        }
        _ => remote.into(),
    };
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    Some(Route { from: (any, 0).into(), to })
}

/// Whether `ip` can name one other host on a wire.
pub fn is_unicast(ip: Ipv4Addr) -> bool {
    matches!(ip.octets()[0], 1..=126 | 128..=223)
}

/// Read each time, since it changes when the host moves to another network.
fn host_resolver() -> SocketAddr {
    let text = host::read_limited("/etc/resolv.conf".as_ref(), MAX_RESOLV_CONF_BYTES);
    (first_name_server(&String::from_utf8_lossy(&text.unwrap_or_default())), DNS_PORT).into()
}

/// With none listed, the C library asks this host too.
fn first_name_server(resolv_conf: &str) -> IpAddr {
    let server =
        |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    resolv_conf.lines().find_map(server).unwrap_or(Ipv4Addr::LOCALHOST.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_gateway_leads_to_loopback() {
        let resolver = "[::1]:5353".parse().ok();
        let target = |remote: &str| Some(route(remote.parse().unwrap(), resolver)?.to.to_string());
        assert_eq!(target("10.0.2.2:80").unwrap(), "127.0.0.1:80");
        assert_eq!(target("10.0.2.3:53").unwrap(), "[::1]:5353");
        assert_eq!(target("192.0.2.1:80").unwrap(), "192.0.2.1:80");
        for ip in ["10.0.2.3", "10.0.2.255", "127.0.0.1", "0.0.0.0", "169.254.1.1", "224.0.0.1"] {
            assert_eq!(target(&format!("{ip}:80")), None, "{ip}");
        }
    }

    #[test]
    fn the_first_usable_name_server_is_taken() {
        let text = "# nameserver 192.0.2.1\nnameserver fe80::1%eth0\nnameserver\t192.0.2.3 # x\r\n";
        assert_eq!(first_name_server(text).to_string(), "192.0.2.3");
        assert_eq!(first_name_server("search example\n").to_string(), "127.0.0.1");
    }
}
