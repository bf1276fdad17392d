//! A guest for the user-mode network: a second smoltcp stack, on a port that the test can swap.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::socket::{tcp, udp};
use smoltcp::wire::{EthernetAddress, IpCidr};
use understudy_backends::net::Port;

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// Only there to end a test that hangs.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Guest {
    pub port: Port,
    pub sockets: SocketSet<'static>,
    interface: Interface,
    wire: Wire,
    last_port: u16,
}

impl Guest {
    /// It has its address, and has not said a word.
    pub fn new(port: Port) -> Self {
        let mut wire = Wire::default();
        let config = Config::new(EthernetAddress(MAC).into());
        let mut interface = Interface::new(config, &mut wire, smoltcp::time::Instant::now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));
        Self { port, sockets: SocketSet::new(Vec::new()), interface, wire, last_port: 1024 }
    }

    /// Runs the stack until `step` has a result.
    pub async fn until<T>(&mut self, mut step: impl FnMut(&mut Self) -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            self.poll();
            let result = step(self);
            self.poll();
            if let Some(result) = result {
                return result;
            }
            assert!(started.elapsed() < PATIENCE, "the guest is stuck");
            // Briefly, since `step` may be waiting for something on the host.
            if let Ok(frame) =
                tokio::time::timeout(Duration::from_millis(2), self.port.recv()).await
            {
                self.wire.incoming.push_back(frame);
                self.wire.incoming.extend(std::iter::from_fn(|| self.port.try_recv()));
            }
        }
    }

    fn poll(&mut self) {
        self.interface.poll(smoltcp::time::Instant::now(), &mut self.wire, &mut self.sockets);
        self.wire.outgoing.drain(..).for_each(|frame| self.port.send(frame));
    }

    pub fn tcp(&mut self, handle: SocketHandle) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(handle)
    }

    fn new_tcp(&mut self) -> SocketHandle {
        let buffer = || tcp::SocketBuffer::new(vec![0; 60_000]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        self.sockets.add(socket)
    }

    pub fn listen(&mut self, port: u16) -> SocketHandle {
        let handle = self.new_tcp();
        self.tcp(handle).listen(port).unwrap();
        handle
    }

    /// To a port on the host's loopback.
    pub fn connect(&mut self, port: u16) -> SocketHandle {
        let handle = self.new_tcp();
        self.last_port += 1;
        let socket = self.sockets.get_mut::<tcp::Socket>(handle);
        socket.connect(self.interface.context(), (GATEWAY, port), self.last_port).unwrap();
        handle
    }

    /// Sends back what has arrived, and closes once the peer has. Returns how much that was.
    pub fn echo(&mut self, handle: SocketHandle) -> usize {
        let socket = self.tcp(handle);
        let mut data = vec![0; socket.send_capacity() - socket.send_queue()];
        match socket.recv_slice(&mut data) {
            Ok(count) => socket.send_slice(&data[..count]).unwrap(),
            Err(tcp::RecvError::Finished) => {
                socket.close();
                0
            }
            Err(tcp::RecvError::InvalidState) => 0,
        }
    }

    /// Sends a datagram from a new port, and returns the answer and where it seems to come from.
    pub async fn ask(&mut self, to: (Ipv4Addr, u16), question: &[u8]) -> (Vec<u8>, String) {
        let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY], vec![0; 2000]);
        let mut socket = udp::Socket::new(buffer(), buffer());
        self.last_port += 1;
        socket.bind(self.last_port).unwrap();
        socket.send_slice(question, to).unwrap();
        let handle = self.sockets.add(socket);
        let answer = self.until(|guest| {
            let (answer, from) = guest.sockets.get_mut::<udp::Socket>(handle).recv().ok()?;
            Some((answer.to_vec(), from.endpoint.to_string()))
        });
        let answer = answer.await;
        self.sockets.remove(handle);
        answer
    }
}

#[derive(Default)]
struct Wire {
    incoming: VecDeque<Bytes>,
    outgoing: Vec<Bytes>,
}

struct Incoming(Bytes);
struct Outgoing<'a>(&'a mut Vec<Bytes>);

impl Device for Wire {
    type RxToken<'a> = Incoming;
    type TxToken<'a> = Outgoing<'a>;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Incoming, Outgoing<'_>)> {
        Some((Incoming(self.incoming.pop_front()?), Outgoing(&mut self.outgoing)))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(&mut self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

impl RxToken for Incoming {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut frame = vec![0; length];
        let result = fill(&mut frame);
        self.0.push(frame.into());
        result
    }
}
