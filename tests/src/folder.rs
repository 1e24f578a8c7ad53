//! Temporary folders that cannot outlive this process.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::unistd::User;

use crate::process::Reaper;

/// Tries twice, because a server that is being killed may still write a file.
const REMOVE: &str = r#"rm -rf "$1" || { sleep 2; rm -rf "$1"; }"#;

/// A temporary folder, removed on drop or when this process ends.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    _reaper: Reaper,
}

impl Folder {
    /// Makes an empty one.
    pub fn new() -> Self {
        let folder = tempfile::TempDir::with_prefix("lock-tests-");
        let path = folder.expect("a temporary folder").keep();
        let _reaper = Reaper::new(REMOVE, &path);
        Self { path, _reaper }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of a file in it.
    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path.display())
    }

    /// Writes a file that only its owner may read, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.file(name);
        fs::write(&path, contents).expect("the folder is writable");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).expect("the file is ours");
        path
    }

    /// Makes `user` the owner of the folder and of the files directly in it.
    pub(crate) fn give_to(&self, user: &User) {
        let files = fs::read_dir(&self.path).expect("the folder is readable");
        let files = files.map(|file| file.expect("the folder is readable").path());
        for path in files.chain([self.path.clone()]) {
            chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).expect("root may chown");
        }
    }
}

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}
