//! A table's file as this process has it mapped. The other modules of this folder add `Table`'s methods.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Mutex;
use std::sync::atomic::Ordering::*;

use once_cell::race::OnceBox;

use super::consumption::Consumer;
use super::header::{Header, Identity};
use super::local::{ArenaMaps, Local};
use super::overlay::Overlays;
use super::schema::{Level, Schema, Settings};
use crate::error::{During, Error, Result, refuse};
use crate::fork::PerProcess;
use crate::memory::Mapping;
use crate::os;

pub struct Table {
    pub(super) file: File,
    pub(super) identity: Identity,
    pub(super) writable: bool,
    pub(super) control: Mapping,
    /// Mapped when this process first finds the description sealed. Racing threads each build one, so
    /// that a fork can never catch a lock held.
    pub(super) body: OnceBox<Body>,
    pub(super) local: PerProcess<Local>,
    /// Until the first write: the settings last read, and the header's word that led to them.
    pub(super) last_settings: Mutex<Option<(u64, Settings)>>,
    pub(super) overlays: PerProcess<Overlays>,
    pub(crate) consumer: PerProcess<Consumer>,
}

/// The slots, columns and tree, and the arena after them.
pub(crate) struct Body {
    pub schema: Schema,
    /// Its offset in the file.
    pub start: usize,
    pub map: Mapping,
    pub arena: ArenaMaps,
    pub levels: Vec<Level>,
}

/// A file's device and inode.
pub(super) type FileId = (u64, u64);

pub(super) fn file_id(metadata: &std::fs::Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

impl Table {
    #[inline(always)]
    pub(crate) fn header(&self) -> &Header {
        self.control.at(0)
    }

    /// Changes when rows are dropped all at once, by an emptying or a restore.
    pub fn origin(&self) -> u64 {
        self.header().origin.get()
    }

    /// The next ticket.
    pub fn head(&self) -> u64 {
        self.header().head.load(Relaxed)
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    pub fn capacity(&self) -> u64 {
        self.identity.capacity
    }

    pub fn is_on_disk(&self) -> bool {
        self.identity.on_disk
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Rows written so far, overwritten ones included.
    pub fn written(&self) -> u64 {
        self.header().written.load(Relaxed)
    }

    pub fn sampled(&self) -> u64 {
        self.header().sampled.load(Relaxed)
    }

    pub fn holds_pickles(&self) -> bool {
        self.header().pickled.load(Acquire) != 0
    }

    pub(crate) fn require_writable(&self) -> Result<()> {
        if !self.writable {
            refuse!("This table is open for reading only.");
        }
        Ok(())
    }

    pub(super) fn metadata(&self) -> Result<std::fs::Metadata> {
        self.file.metadata().during(|| "Cannot read the table's size".into())
    }

    pub(super) fn id(&self) -> Result<FileId> {
        Ok(file_id(&self.metadata()?))
    }

    pub(super) fn file_len(&self) -> Result<usize> {
        Ok(self.metadata()?.len() as usize)
    }

    pub(super) fn grow(&self, start: usize, end: usize) -> Result<()> {
        let action = || format!("Cannot reserve {} bytes for the table, so nothing was written", end - start);
        if self.identity.on_disk {
            // A reservation that fails halfway keeps what it got, and would leave the disk full.
            let disk = rustix::fs::fstatvfs(&self.file).during(action)?;
            let missing = (end as u64).saturating_sub(self.metadata()?.blocks() * 512);
            if disk.f_blocks > 0 && missing > disk.f_bavail.saturating_mul(disk.f_frsize) {
                return Err(rustix::io::Errno::NOSPC).during(action);
            }
        }
        os::grow(&self.file, start as u64, end as u64, self.identity.on_disk).during(action)
    }

    pub(crate) fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if os::PWRITE_FILLS_FASTER {
            return self
                .file
                .write_all_at(bytes, offset as u64)
                .during(|| "Cannot write to the table".into());
        }
        Mapping::new(&self.file, offset, bytes.len(), true)?.write(0, bytes);
        Ok(())
    }
}

pub(super) fn truncated(found: usize, needed: usize) -> Error {
    Error::damaged(format!("the file is truncated to {found} bytes, of at least {needed}"))
}
