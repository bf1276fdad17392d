//! The secret that a machine's replicas share, and the file that holds it.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::rand::{SecureRandom, SystemRandom};

use crate::tls::Tls;

pub(crate) const SECRET_BYTES: usize = 32;
const LABEL: &str = "understudy-key-v";
const FILE_VERSION: &str = "1";
const MAX_FILE_BYTES: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("{0} already exists, and a key is never overwritten; choose another name or remove it")]
    Exists(PathBuf),
    #[error("cannot write the key {0}: {1}; choose a folder that you can write to")]
    Write(PathBuf, io::Error),
    #[error(
        "cannot read the key {0}: {1}; copy it from the other host, or run `understudy keygen`"
    )]
    Read(PathBuf, io::Error),
    #[error("other users have access to the key {0}; run `chmod 600 {0}`")]
    Exposed(PathBuf),
    #[error("{0} is not an Understudy key; make one with `understudy keygen FILE`")]
    Malformed(PathBuf),
    #[error(
        "the key {0} is in a newer format; upgrade Understudy, or run `understudy keygen FILE`"
    )]
    Newer(PathBuf),
}

/// Whoever holds a machine's key may read its memory and act as its replica. Cheap to clone.
#[derive(Clone)]
pub struct Key {
    pub(crate) tls: Arc<Tls>,
}

impl Key {
    /// Makes a random key in a new file that only its owner can read.
    pub fn generate_file(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists(path.into()),
            _ => KeyError::Write(path.into(), cause),
        };
        let mut secret = [0; SECRET_BYTES];
        SystemRandom::new()
            .fill(&mut secret)
            .map_err(|_| failed(io::Error::other("the kernel gave no random bytes")))?;
        let text = format!("{LABEL}{FILE_VERSION} {}\n", STANDARD.encode(secret));

        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
            .map_err(failed)?;
        if let Err(cause) = file.write_all(text.as_bytes()).and_then(|()| file.sync_all()) {
            // Half a key would only stand in the way of the next attempt.
            let _ = fs::remove_file(path);
            return Err(failed(cause));
        }
        Ok(Self::from_secret(&secret))
    }

    pub fn load(path: impl AsRef<Path>) -> Result<Self, KeyError> {
        let path = path.as_ref();
        let unreadable = |cause| KeyError::Read(path.into(), cause);
        let file = File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        (&file).take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        let secret = parse(&bytes, path)?;
        if file.metadata().map_err(unreadable)?.mode() & 0o077 != 0 {
            return Err(KeyError::Exposed(path.into()));
        }
        Ok(Self::from_secret(&secret))
    }

    pub(crate) fn from_secret(secret: &[u8; SECRET_BYTES]) -> Self {
        Self { tls: Arc::new(Tls::new(secret)) }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Key").finish_non_exhaustive()
    }
}

fn parse(bytes: &[u8], path: &Path) -> Result<[u8; SECRET_BYTES], KeyError> {
    let malformed = || KeyError::Malformed(path.into());
    let text = str::from_utf8(bytes).map_err(|_| malformed())?;
    let text = text.trim_start_matches('\u{feff}').trim();
    let (version, encoded) = text
        .strip_prefix(LABEL)
        .and_then(|rest| rest.split_once(char::is_whitespace))
        .ok_or_else(malformed)?;
    if version != FILE_VERSION {
        return Err(KeyError::Newer(path.into()));
    }
    let secret = STANDARD.decode(encoded.trim()).map_err(|_| malformed())?;
    secret.try_into().map_err(|_| malformed())
}
