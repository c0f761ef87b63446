//! Making a table, or mapping one, and keeping to one descriptor for each in a process.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Mutex, Weak};

use once_cell::race::OnceBox;

use super::file::{FileId, Table, file_id, truncated};
use super::guarded::MAX_TICKET;
use super::header::{HEADER_LEN, Identity, MAX_CAPACITY};
use super::{locks, priority};
use crate::error::{Contention, During, Error, Result, refuse};
use crate::fork::{PerProcess, lock, without_forks};
use crate::memory::Mapping;
use crate::os::{self, Lock};

/// The writable tables of this process, so that it has one descriptor and one seat for each.
static OPEN: Mutex<Vec<(FileId, Weak<Table>)>> = Mutex::new(Vec::new());

pub(super) fn already_open(id: FileId) -> Option<Arc<Table>> {
    without_forks(|| lock(&OPEN).iter().filter(|(own, _)| *own == id).find_map(|(_, table)| table.upgrade()))
}

/// An empty file in anonymous shared memory, which can only grow, and is freed with its last user.
pub fn memory_file() -> Result<File> {
    os::memory_file().during(|| "Cannot create shared memory".into())
}

impl Table {
    /// A table in anonymous shared memory, which is freed with the last process that has it.
    pub fn in_memory(capacity: u64) -> Result<Arc<Self>> {
        Self::anonymous(Identity::new(capacity, false, false))
    }

    pub(super) fn anonymous(identity: Identity) -> Result<Arc<Self>> {
        Self::create(memory_file()?, identity)
    }

    /// A table in an unlinked file in `directory`, so that it can exceed the memory.
    pub fn in_temporary_file(capacity: u64, directory: &std::path::Path) -> Result<Arc<Self>> {
        let file =
            tempfile::tempfile_in(directory).during(|| format!("Cannot create a file in {directory:?}"))?;
        Self::create(file, Identity::new(capacity, false, true))
    }

    pub(super) fn check_capacity(capacity: u64) -> Result<()> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            refuse!("A table holds from 1 to {MAX_CAPACITY} rows, not {capacity}.");
        }
        Ok(())
    }

    pub(super) fn create(file: File, identity: Identity) -> Result<Arc<Self>> {
        Self::check_capacity(identity.capacity)?;
        let mut start = identity.encode();
        start.extend(os::boot_id().during(|| "Cannot read the boot id".into())?.to_le_bytes());
        file.write_all_at(&start, 0)
            .and_then(|()| os::grow(&file, 0, HEADER_LEN as u64, identity.on_disk))
            .during(|| "Cannot create the table".into())?;
        Self::map(file, true)?.register()
    }

    /// The table behind a descriptor that another process passed on.
    pub fn adopt(file: File) -> Result<Arc<Self>> {
        let metadata = file.metadata().during(|| "Cannot use the table's descriptor".into())?;
        if let Some(table) = already_open(file_id(&metadata)) {
            if cfg!(not(target_os = "linux")) {
                // Closing it would drop this process's locks.
                std::mem::forget(file);
            }
            return Ok(table);
        }
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::CLOEXEC)
            .during(|| "Cannot adopt the table".into())?;
        Self::map(file, true)?.register()
    }

    pub(super) fn register(self) -> Result<Arc<Self>> {
        let id = self.id()?;
        self.announce()?;
        let table = Arc::new(self);
        without_forks(|| {
            let mut open = lock(&OPEN);
            open.retain(|(_, table)| table.strong_count() > 0);
            open.push((id, Arc::downgrade(&table)));
        });
        Ok(table)
    }

    /// Maps a file and checks all that can be checked in constant time.
    pub(super) fn map(file: File, writable: bool) -> Result<Self> {
        let failed = || "Cannot read the table".to_string();
        let len = file.metadata().during(failed)?.len() as usize;
        let mut start = vec![0; len.min(Identity::LEN)];
        file.read_exact_at(&mut start, 0).during(failed)?;
        let identity = Identity::decode(&start)?;
        if len < HEADER_LEN {
            return Err(truncated(len, HEADER_LEN));
        }
        let control = Mapping::new(&file, 0, HEADER_LEN, writable)?;
        let (body, local, overlays) = (OnceBox::new(), PerProcess::default(), PerProcess::default());
        let table = Self {
            file,
            identity,
            writable,
            control,
            body,
            local,
            overlays,
            last_settings: Mutex::default(),
            consumer: PerProcess::default(),
        };
        let header = table.header();
        let head = header.head.load(Acquire);
        let sound = [
            &header.origin,
            &header.evicted,
            &header.holes_until,
            &header.home_capacity,
            &header.home_first,
            &header.highest,
        ]
        .iter()
        .all(|word| word.is_sound())
            && header.origin.get().is_multiple_of(identity.capacity)
            && [&header.alpha, &header.eps]
                .iter()
                .all(|word| priority::is_allowed(f64::from_bits(word.load(Relaxed))))
            && head < MAX_TICKET
            && (head == 0 || table.place().is_sealed());
        if !sound {
            return Err(Error::damaged("the counters in its header contradict each other"));
        }
        table.settings()?;
        Ok(table)
    }

    /// Shows others that the table is open.
    pub(super) fn announce(&self) -> Result<()> {
        self.announce_boot()?;
        match os::try_lock(&self.file, locks::OPEN, Lock::Shared).during(|| "Cannot lock the table".into())? {
            true => Ok(()),
            false => Err(Error::Busy(Contention::BeingReplaced)),
        }
    }

    /// Undoes `announce` for a finished checkpoint, so that the next save can replace it whatever becomes of
    /// this process.
    pub(super) fn withdraw(&self) -> Result<()> {
        os::try_lock(&self.file, locks::OPEN, Lock::Released)
            .map(drop)
            .during(|| "Cannot unlock the table".into())
    }

    /// Shows others in which boot this process runs, and returns that boot's id.
    pub(super) fn announce_boot(&self) -> Result<u64> {
        let boot = os::boot_id().during(|| "Cannot read the boot id".into())?;
        os::try_lock(&self.file, locks::boot(boot), Lock::Shared)
            .during(|| "Cannot lock the table".into())?;
        Ok(boot)
    }
}
