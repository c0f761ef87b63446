//! The table: one file, mapped by every process that uses it.

pub(crate) mod arena;
mod budget;
mod checkpoint;
mod copy;
mod directory;
mod document;
mod floor;
pub(crate) mod header;
mod lanes;
pub(crate) mod links;
pub(crate) mod locks;
pub(crate) mod priority;
mod recover;
mod refresh;
pub(crate) mod ring;
pub(crate) mod schema;
pub(crate) mod seat;
pub(crate) mod stamp;
pub(crate) mod tree;
mod verify;

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

use once_cell::race::OnceBox;

pub use directory::FILE_NAME;
pub use header::{FORMAT_VERSION, LANES, MAX_CAPACITY};
pub use priority::{Priorities, Reduction};
pub use schema::{Episodes, Field, Settings};
pub use stamp::SEATS;
pub use verify::{Summary, Verdict};

use crate::error::{During, Error, Result, refuse};
use crate::fork::{PerProcess, lock, without_forks};
use crate::memory::Mapping;
use crate::os;
use header::{HEADER_LEN, Header, Identity, MAX_TICKET};
use ring::Ring;
use schema::Schema;

pub struct Table {
    file: File,
    identity: Identity,
    writable: bool,
    control: Mapping,
    /// Mapped when this process first finds the description sealed. Racing threads each build one, so
    /// that a fork can never catch a lock held.
    body: OnceBox<Body>,
    local: PerProcess<Local>,
}

/// The slots, columns and tree, and the arena after them.
pub(crate) struct Body {
    pub schema: Schema,
    /// Its offset in the file.
    pub start: usize,
    pub map: Mapping,
    pub arena: arena::Windows,
    pub levels: Vec<tree::Level>,
}

/// What belongs to this process alone.
#[derive(Default)]
struct Local {
    tenure: seat::Tenure,
    holes: Mutex<ring::Holes>,
    cursors: Mutex<Vec<arena::Cursor>>,
    /// The bytes of the blobs that it has written and expected to die young.
    short_lived: AtomicUsize,
    /// The slots that it has taken from each lane's epochs.
    claimed: [AtomicUsize; LANES],
}

/// A file's device and inode.
type FileId = (u64, u64);

/// The writable tables of this process, so that it has one descriptor and one seat for each.
static OPEN: Mutex<Vec<(FileId, Weak<Table>)>> = Mutex::new(Vec::new());

fn file_id(metadata: &std::fs::Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn already_open(id: FileId) -> Option<Arc<Table>> {
    without_forks(|| lock(&OPEN).iter().filter(|(own, _)| *own == id).find_map(|(_, table)| table.upgrade()))
}

impl Table {
    /// A table in anonymous shared memory, which is freed with the last process that has it.
    pub fn in_memory(capacity: u64) -> Result<Arc<Self>> {
        Self::anonymous(Identity { capacity, checksums: false, on_disk: false })
    }

    fn anonymous(identity: Identity) -> Result<Arc<Self>> {
        Self::create(os::memory_file().during(|| "Cannot create shared memory".into())?, identity)
    }

    /// A table in an unlinked file in `directory`, so that it can exceed the memory.
    pub fn in_temporary_file(capacity: u64, directory: &std::path::Path) -> Result<Arc<Self>> {
        let file =
            tempfile::tempfile_in(directory).during(|| format!("Cannot create a file in {directory:?}"))?;
        Self::create(file, Identity { capacity, checksums: false, on_disk: true })
    }

    fn check_capacity(capacity: u64) -> Result<()> {
        if !(1..=MAX_CAPACITY).contains(&capacity) {
            refuse!("A table holds from 1 to {MAX_CAPACITY} rows, not {capacity}.");
        }
        Ok(())
    }

    fn create(file: File, identity: Identity) -> Result<Arc<Self>> {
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

    fn register(self) -> Result<Arc<Self>> {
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
    fn map(file: File, writable: bool) -> Result<Self> {
        let failed = || "Cannot read the table".to_string();
        let len = file.metadata().during(failed)?.len() as usize;
        let mut start = vec![0; len.min(Identity::LEN)];
        file.read_exact_at(&mut start, 0).during(failed)?;
        let identity = Identity::decode(&start)?;
        if len < HEADER_LEN {
            return Err(truncated(len, HEADER_LEN));
        }
        let control = Mapping::new(&file, 0, HEADER_LEN, writable)?;
        let table =
            Self { file, identity, writable, control, body: OnceBox::new(), local: PerProcess::default() };
        let header = table.header();
        let head = header.head.load(Acquire);
        let sound =
            [&header.origin, &header.evicted, &header.doubt_until, &header.home_capacity, &header.home_first]
                .iter()
                .all(|floor| floor.is_sound())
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

    #[inline(always)]
    pub(crate) fn header(&self) -> &Header {
        self.control.at(0)
    }

    #[inline]
    fn body(&self) -> Result<Option<&Body>> {
        if let Some(body) = self.body.get() {
            return Ok(Some(body));
        }
        let place = self.place();
        if !place.is_sealed() {
            return Ok(None);
        }
        let load = || {
            let document = self.document(place)?;
            let schema =
                (document.form.and_then(|form| Schema::new(self.identity, document.settings, form).ok()))
                    .filter(|schema| Some(&schema.layout) == document.layout.as_ref())
                    .ok_or_else(|| Error::damaged("its layout does not follow from its fields"))?;
            let (start, len, found) = (place.body(), schema.layout.arena, self.file_len()?);
            if found < start + len {
                return Err(truncated(found, start + len));
            }
            let map = Mapping::new(&self.file, start, len, self.writable)?;
            let levels = tree::Level::all(schema.layout.tree, self.capacity() as usize);
            Ok(Box::new(Body { schema, start, map, arena: arena::Windows::default(), levels }))
        };
        self.body.get_or_try_init(load).map(Some)
    }

    /// The rows, once the first write has fixed their form.
    #[inline]
    pub(crate) fn ring(&self) -> Result<Option<Ring<'_>>> {
        Ok(self.body()?.map(|body| Ring::new(self, body)))
    }

    /// The rows, after fixing their form with `propose` if nobody has yet.
    pub(crate) fn sealed_ring(&self, propose: impl Fn(Settings) -> Result<Schema>) -> Result<Ring<'_>> {
        self.require_writable()?;
        loop {
            match self.ring()? {
                Some(ring) => return Ok(ring),
                None => self.seal(&propose)?,
            }
        }
    }

    pub(crate) fn claimed(&self, lane: usize) -> &AtomicUsize {
        &self.local.get().claimed[lane]
    }

    /// Changes when rows are dropped all at once, by an emptying or a restore.
    pub fn origin(&self) -> u64 {
        self.header().origin.get()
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

    /// A fixed table's fields, and the address and length of the body in which their offsets count.
    pub fn fields(&self) -> Result<Option<(&[Field], *mut u8, usize)>> {
        Ok(self.body()?.map(|body| (&body.schema.layout.fields[..], body.map.pointer(0, 0), body.map.len())))
    }

    /// Makes every row written so far survive a power loss.
    pub fn flush(&self) -> Result<()> {
        if !self.identity.checksums {
            return Ok(());
        }
        if let Some(body) = self.body()? {
            body.arena.flush()?;
            body.map.flush()?;
        }
        self.control.flush()?;
        self.file.sync_all().during(|| "Cannot flush the table".into())
    }

    pub(crate) fn require_writable(&self) -> Result<()> {
        if !self.writable {
            refuse!("This table is open for reading only.");
        }
        Ok(())
    }

    fn metadata(&self) -> Result<std::fs::Metadata> {
        self.file.metadata().during(|| "Cannot read the table's size".into())
    }

    fn id(&self) -> Result<FileId> {
        Ok(file_id(&self.metadata()?))
    }

    fn file_len(&self) -> Result<usize> {
        Ok(self.metadata()?.len() as usize)
    }

    fn grow(&self, start: usize, end: usize) -> Result<()> {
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

fn truncated(found: usize, needed: usize) -> Error {
    Error::damaged(format!("the file is truncated to {found} bytes, of at least {needed}"))
}
