//! A new machine's UUID and MAC addresses, where the user has given none.
//!
//! cloud-init and installers tie a guest's network settings to the MAC address of its first boot.
//! So a machine that boots an image of its own gets the same address at each cold start.

use proto::spec::MachineSpec;
use twox_hash::{XxHash3_64, XxHash3_128};

use crate::config::{Config, DEFAULT_NAME, NetPort};

pub(crate) const LOCAL_UNICAST: u8 = 0x02;

/// The same for every copy that `pair` keeps beside a mirrored disk. Machines without a name may
/// have the same path on many hosts, so theirs also depends on the host.
pub(crate) fn default_uuid(config: &Config) -> [u8; 16] {
    let disk = config.disks.first().and_then(|disk| disk.path.canonicalize().ok());
    let place =
        disk.as_ref().map(|path| path.with_file_name(path.file_prefix().unwrap_or_default()));
    let host = (config.name == DEFAULT_NAME).then(backends::machine_id).flatten();
    let name = host.as_ref().unwrap_or(&config.name);
    let place = place.unwrap_or_default().into_os_string().into_encoded_bytes();
    let hash = XxHash3_128::oneshot_with_seed(XxHash3_64::oneshot(name.as_bytes()), &place);
    uuid::Builder::from_custom_bytes(hash.to_be_bytes()).into_uuid().into_bytes()
}

/// Replaces the random addresses of a new machine that has firmware or cloud-init.
pub(crate) fn make_macs_last(spec: &mut MachineSpec, config: &Config) {
    if spec.firmware.is_none() && !spec.nocloud {
        return;
    }
    for (index, (nic, net)) in (0..).zip(spec.nics.iter_mut().zip(&config.nets)) {
        // A user-mode network has no other machine, so its address need not even follow the disk.
        let uuid = if matches!(net.port, NetPort::Tap(_)) { spec.uuid } else { [0; 16] };
        let [a, b, c, d, e, ..] = XxHash3_64::oneshot_with_seed(index, &uuid).to_le_bytes();
        nic.mac = net.mac.unwrap_or([LOCAL_UNICAST, a, b, c, d, e]);
    }
}
