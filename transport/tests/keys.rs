//! Key files, as users make, copy and mangle them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use understudy_transport::{Key, KeyError, Listener, connect};

#[test]
fn a_key_file_is_private_and_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    assert!(matches!(Key::load(&path), Err(KeyError::Read(..))));
    Key::generate_file(&path).unwrap();
    let text = fs::read(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(matches!(Key::generate_file(&path), Err(KeyError::Exists(_))));
    assert_eq!(fs::read(&path).unwrap(), text);

    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    assert!(Key::load(&path).unwrap_err().to_string().contains("chmod 600"));
}

#[tokio::test]
async fn a_key_that_went_through_another_editor_is_the_same_key() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    let listener = Listener::bind("127.0.0.1:0", Some(Key::generate_file(&path).unwrap())).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, format!("\u{feff}{} \t\r\n\r\n", text.trim())).unwrap();
    let key = Key::load(&path).unwrap();
    connect(&listener.local_addr().to_string(), Some(&key)).await.unwrap();
}

#[test]
fn a_damaged_or_newer_key_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    Key::generate_file(&path).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    for length in 0..text.trim().len() {
        fs::write(&path, &text[..length]).unwrap();
        assert!(matches!(Key::load(&path), Err(KeyError::Malformed(_))), "{length} bytes");
    }
    fs::write(&path, text.replace("-v1 ", "-v2 ")).unwrap();
    assert!(matches!(Key::load(&path), Err(KeyError::Newer(_))));
}
