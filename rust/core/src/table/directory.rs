//! Tables that have a name: creating, opening and replacing the file in a directory.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use tempfile::TempPath;

use super::file::{Table, file_id};
use super::header::Identity;
use super::locks;
use super::open::already_open;
use super::schema::Settings;
use crate::error::{Contention, During, Error, Result};
use crate::os::{self, Lock};

pub const FILE_NAME: &str = "table.rlrs";
/// How the name starts of a file that is still being made.
const UNFINISHED: &str = ".unfinished-table-";

pub(super) fn make_directory(directory: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
        .during(|| format!("Cannot create {directory:?}"))
}

pub(super) fn sync_directory(directory: &Path) -> Result<()> {
    File::open(directory)
        .and_then(|opened| opened.sync_all())
        .during(|| format!("Cannot flush {directory:?}"))
}

/// Opens the file at `path`, if there is one, to replace it. Fails unless this process has it closed and
/// `is_free` says that the others do.
fn open_unused(path: &Path, is_free: impl FnOnce(&File) -> io::Result<bool>) -> Result<Option<File>> {
    let Ok(metadata) = fs::metadata(path) else { return Ok(None) };
    if already_open(file_id(&metadata)).is_none() {
        let action = || format!("Cannot replace {path:?}");
        let file = File::options().read(true).write(true).open(path).during(action)?;
        if is_free(&file).during(action)? {
            return Ok(Some(file));
        }
    }
    Err(Error::Busy(Contention::StillOpen(path.into())))
}

/// Locks a byte of the file at `path`, if there is one, so that it can be replaced.
fn claim(path: &Path, byte: u64) -> Result<Option<File>> {
    open_unused(path, |file| os::try_lock(file, byte, Lock::Exclusive))
}

/// Fails if any process has the table at `path` open. It takes no lock, which could hold up another saver.
pub(super) fn require_closed(path: &Path) -> Result<()> {
    open_unused(path, |file| Ok(!os::is_locked(file, locks::OPEN))).map(drop)
}

impl Table {
    /// A table in `directory`, under a name that is removed when it is dropped. What a killed process left of
    /// such tables is removed first.
    pub(super) fn unfinished(directory: &Path, identity: Identity) -> Result<(Arc<Self>, TempPath)> {
        let action = || format!("Cannot create a table in {directory:?}");
        for entry in fs::read_dir(directory).during(action)?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(UNFINISHED)
                && let Ok(_held) = claim(&entry.path(), locks::MAKER)
            {
                fail_point!("file.leftover_claimed");
                let _ = fs::remove_file(entry.path());
            }
        }
        loop {
            let (file, name) = tempfile::Builder::new()
                .prefix(UNFINISHED)
                .tempfile_in(directory)
                .during(action)?
                .into_parts();
            fail_point!("file.named");
            // Until it is locked, another process may take it for a leftover.
            if os::try_lock(&file, locks::MAKER, Lock::Shared).during(action)? && name.exists() {
                fail_point!("file.locked");
                return Ok((Self::create(file, identity)?, name));
            }
        }
    }

    /// A new table in `directory`. One that is there already is an error, unless `replace` is set.
    pub fn in_directory(
        capacity: u64,
        settings: Settings,
        directory: &Path,
        replace: bool,
    ) -> Result<Arc<Self>> {
        Self::check_capacity(capacity)?;
        make_directory(directory)?;
        let path = directory.join(FILE_NAME);
        let action = || format!("Cannot create {path:?}");
        // It gets its name only once it can be opened.
        let (table, name) = Self::unfinished(directory, Identity::new(capacity, true, true))?;
        if settings != Settings::default() {
            table.configure(settings)?;
        }
        let named = match if replace { claim(&path, locks::OPEN)? } else { None } {
            Some(_old) => name.persist(&path),
            None => name.persist_noclobber(&path),
        };
        match named.map_err(|failed| failed.error) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(error).during(|| {
                format!("{directory:?} already holds a table. Open it with rlrs.open, or replace it with existsok=True")
            }),
            other => other.during(action).map(|()| table),
        }
    }

    /// Attaches to the table in `directory`, and returns how many torn rows that dropped. Only the first
    /// writable open after a reboot looks at the rows.
    pub fn open(directory: &Path, writable: bool) -> Result<(Arc<Self>, u64)> {
        let path = directory.join(FILE_NAME);
        let action = || format!("Cannot open a table in {directory:?}");
        let metadata = fs::metadata(&path).during(action)?;
        if let Some(table) = already_open(file_id(&metadata)) {
            return Ok((table, 0));
        }
        if !metadata.is_file() {
            return Err(Error::Damaged(format!("{path:?} is not an rlrs table.")));
        }
        let table =
            Self::map(File::options().read(true).write(writable).open(&path).during(action)?, writable)?;
        if !writable {
            return Ok((Arc::new(table), 0));
        }
        table.require_one_machine()?;
        if metadata.blocks() * 512 < metadata.len() {
            // A copy may have holes, and writing into one on a full disk would be a SIGBUS.
            table.grow(0, metadata.len() as usize)?;
        }
        let dropped = table.recover()?;
        if let Some(ring) = table.ring()? {
            ring.check_arena_length()?;
        }
        Ok((table.register()?, dropped))
    }

    /// `flush`, and the directory entry that leads to the file.
    pub fn flush_in(&self, directory: &Path) -> Result<()> {
        self.flush()?;
        sync_directory(directory)
    }
}
