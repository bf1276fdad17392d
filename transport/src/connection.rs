//! An authenticated connection, and the way to open one.

use std::net::SocketAddr;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};

use crate::error::Failure;
use crate::{Error, Key, Reader, Refusal, Version, Writer, handshake, socket};

/// A connection whose peer has passed the handshake.
pub struct Connection {
    local: SocketAddr,
    peer: SocketAddr,
    reader: Reader,
    writer: Writer,
}

impl Connection {
    pub(crate) fn new<R, W>(
        local: SocketAddr,
        peer: SocketAddr,
        version: Version,
        (source, sink): (R, W),
    ) -> Self
    where
        R: AsyncRead + Send + Sync + Unpin + 'static,
        W: AsyncWrite + Send + Sync + Unpin + 'static,
    {
        Self {
            local,
            peer,
            reader: Reader::new(source, version),
            writer: Writer::new(sink, version),
        }
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The connection closes when both halves have been dropped.
    pub fn split(self) -> (Reader, Writer) {
        (self.reader, self.writer)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Connection({} to {})", self.local, self.peer)
    }
}

/// Makes one attempt, of a few seconds at most, to connect to `HOST:PORT` in the newest version
/// that both ends speak. [`Error::is_unreachable`] says whether another is worth making.
pub async fn connect(address: &str, key: Option<&Key>) -> Result<Connection, Error> {
    let newest = connect_with(address, key, Version::NEWEST).await;
    // An older listener names its version and hangs up.
    if let Err(Error::Refused { why: Refusal::Version(theirs), .. }) = newest
        && let Some(version) = Version::from_number(theirs)
    {
        return connect_with(address, key, version).await;
    }
    newest
}

/// As [`connect`], for a caller that knows which version its machine speaks.
pub async fn connect_with(
    address: &str,
    key: Option<&Key>,
    version: Version,
) -> Result<Connection, Error> {
    let resolving = async { Ok(tokio::net::lookup_host(address).await?.collect::<Vec<_>>()) };
    let candidates = handshake::in_time(resolving).await.map_err(|failure| match failure {
        Failure::Io(cause) if cause.kind() == io::ErrorKind::InvalidInput => {
            Error::BadAddress(address.into())
        }
        failure => failure.about(address),
    })?;
    require_loopback_or_key(address, &candidates, key)?;
    let connecting =
        async { handshake::client(socket::connect(&candidates).await?, key, version).await };
    handshake::in_time(connecting).await.map_err(|failure| failure.about(address))
}

pub(crate) fn require_loopback_or_key(
    address: &str,
    candidates: &[SocketAddr],
    key: Option<&Key>,
) -> Result<(), Error> {
    if key.is_some() || candidates.iter().all(|each| each.ip().to_canonical().is_loopback()) {
        Ok(())
    } else {
        Err(Error::NotLoopback(address.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_key_every_address_of_a_name_must_be_loopback() {
        let allowed = |addresses: &[&str], key| {
            let candidates: Vec<_> = addresses.iter().map(|each| each.parse().unwrap()).collect();
            require_loopback_or_key("name:1", &candidates, key).is_ok()
        };
        assert!(allowed(&["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.9]:1"], None));
        assert!(!allowed(&["127.0.0.1:1", "192.0.2.1:1"], None));
        assert!(!allowed(&["0.0.0.0:1"], None));
        assert!(allowed(&["192.0.2.1:1"], Some(&Key::from_secret(&[7; 32]))));
    }
}
