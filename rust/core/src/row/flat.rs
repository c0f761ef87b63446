//! Rows on their way in: a skeleton, the sizes that complete it, and the bytes of each leaf.

use std::borrow::Cow;

use super::dtype::DType;
use super::skeleton::{Container, Kind, MAX_DEPTH, MAX_NODES, tag};

pub const MAX_ROW_BYTES: usize = 1 << 31;
/// The most rows that one call writes or draws.
pub const MAX_BATCH: usize = 1 << 31;

/// Why an item cannot be part of a row. The message is a clause: the caller knows which item it was.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadItem {
    #[error("it is nested more than {MAX_DEPTH} deep, or contains itself")]
    TooDeep,
    #[error("it has more than {MAX_NODES} entries")]
    TooManyEntries,
    #[error("a key of {0} bytes is over the limit of {max}", max = u16::MAX)]
    LongKey(usize),
    #[error("its shape {shape:?} lacks the {batch_dims} leading dimension(s) of a batch")]
    NoBatch { shape: Vec<usize>, batch_dims: usize },
    #[error("a batch of size {0:?} is over the limit of {MAX_BATCH} rows")]
    LargeBatch(Vec<usize>),
    #[error("its shape {shape:?} does not start with the batch's size, {batch:?}")]
    OtherBatch { shape: Vec<usize>, batch: Vec<usize> },
    #[error("its shape {0:?} is too large")]
    LargeShape(Vec<usize>),
    #[error("its {bytes} bytes do not make {} of shape {shape:?}", dtype.name())]
    WrongLength { bytes: usize, dtype: DType, shape: Vec<usize> },
    #[error("its names, {0:?}, are not one for each dimension")]
    WrongNames(Vec<Option<String>>),
}

/// One row, or a batch of rows with the same skeleton and sizes. Describe it depth first.
#[derive(Default)]
pub struct Flat<'a> {
    pub(crate) skeleton: Vec<u8>,
    pub(crate) dims: Vec<u32>,
    /// Each leaf's bytes for all the rows, row after row.
    pub(crate) leaves: Vec<Cow<'a, [u8]>>,
    pub(crate) pickled: bool,
    /// How many leading dimensions count rows, and their sizes once an array has shown them.
    batch_dims: usize,
    batch: Option<Vec<usize>>,
    depth: usize,
    nodes: usize,
}

impl<'a> Flat<'a> {
    pub fn new(batch_dims: usize) -> Self {
        let (skeleton, dims, leaves) =
            (Vec::with_capacity(192), Vec::with_capacity(16), Vec::with_capacity(12));
        Self { skeleton, dims, leaves, batch_dims, ..Self::default() }
    }

    pub fn batch(&self) -> &[usize] {
        self.batch.as_deref().unwrap_or_default()
    }

    pub fn rows(&self) -> usize {
        match &self.batch {
            Some(batch) => batch.iter().product(),
            None => usize::from(self.batch_dims == 0),
        }
    }

    /// The sizes of all its arrays and TensorDicts, end to end.
    pub fn dims(&self) -> &[u32] {
        &self.dims
    }

    /// The type and bytes of what is just one tensor, array or number.
    pub fn into_array(mut self) -> Option<(DType, Cow<'a, [u8]>)> {
        let [kind, dtype, _rank] = self.skeleton[..] else { return None };
        (tag::LEAF..tag::LEAF + Kind::Text as u8)
            .contains(&kind)
            .then_some((*DType::ALL.get(usize::from(dtype))?, self.leaves.pop()?))
    }

    /// Only the description, so that the leaves' memory may be written.
    pub fn without_data(self) -> Flat<'static> {
        let Self { skeleton, dims, pickled, batch_dims, batch, depth, nodes, .. } = self;
        Flat { skeleton, dims, leaves: Vec::new(), pickled, batch_dims, batch, depth, nodes }
    }

    /// The bytes of one leaf in one row.
    pub(crate) fn cell(&self, leaf: usize, row: usize) -> &[u8] {
        let width = self.leaves[leaf].len() / self.rows();
        &self.leaves[leaf][row * width..][..width]
    }

    /// One row's sizes and skeleton, as they stand before its data in the arena.
    pub(crate) fn head(&self) -> Vec<u8> {
        let counts = [self.skeleton.len() as u32, self.dims.len() as u32];
        let numbers = counts.iter().chain(&self.dims).flat_map(|number| number.to_le_bytes());
        numbers.chain(self.skeleton.iter().copied()).collect()
    }

    /// The length of one row in the arena. There must be a row.
    pub(crate) fn row_bytes(&self) -> usize {
        let data = self.leaves.iter().map(|leaf| leaf.len()).sum::<usize>() / self.rows();
        8 + 4 * self.dims.len() + self.skeleton.len() + data
    }

    fn start(&mut self, tag: u8) -> Result<(), BadItem> {
        self.nodes += 1;
        if self.depth > MAX_DEPTH {
            return Err(BadItem::TooDeep);
        }
        if self.nodes > MAX_NODES {
            return Err(BadItem::TooManyEntries);
        }
        self.skeleton.push(tag);
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<(), BadItem> {
        let Ok(len) = u16::try_from(text.len()) else {
            return Err(BadItem::LongKey(text.len()));
        };
        self.skeleton.extend(len.to_le_bytes());
        self.skeleton.extend(text.as_bytes());
        Ok(())
    }

    fn shape(&mut self, shape: &[usize]) -> Result<(), BadItem> {
        let Some((batch, own)) = shape.split_at_checked(self.batch_dims) else {
            return Err(BadItem::NoBatch { shape: shape.to_vec(), batch_dims: self.batch_dims });
        };
        match &self.batch {
            None if batch.iter().fold(1usize, |rows, &size| rows.saturating_mul(size)) > MAX_BATCH => {
                return Err(BadItem::LargeBatch(batch.to_vec()));
            }
            None => self.batch = Some(batch.to_vec()),
            Some(known) if known == batch => {}
            Some(known) => return Err(BadItem::OtherBatch { shape: shape.to_vec(), batch: known.clone() }),
        }
        if own.len() > 60 || own.iter().any(|&size| size > u32::MAX as usize) {
            return Err(BadItem::LargeShape(shape.to_vec()));
        }
        self.skeleton.push(own.len() as u8);
        self.dims.extend(own.iter().map(|&size| size as u32));
        Ok(())
    }

    pub fn none(&mut self) -> Result<(), BadItem> {
        self.start(tag::NONE)
    }

    /// `data` is contiguous and little-endian, and `shape` includes the batch's dimensions.
    pub fn leaf(
        &mut self,
        kind: Kind,
        dtype: DType,
        shape: &[usize],
        data: Cow<'a, [u8]>,
    ) -> Result<(), BadItem> {
        if shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size)) != Some(data.len()) {
            return Err(BadItem::WrongLength { bytes: data.len(), dtype, shape: shape.to_vec() });
        }
        self.start(tag::LEAF + kind as u8)?;
        self.skeleton.push(dtype as u8);
        self.shape(shape)?;
        self.pickled |= kind == Kind::Pickle;
        self.leaves.push(data);
        Ok(())
    }

    /// Opens a container, which `close` ends. Only a TensorDict has a `batch_size`.
    pub fn open(&mut self, container: Container, batch_size: &[usize]) -> Result<(), BadItem> {
        self.start(tag::LIST + container as u8)?;
        self.depth += 1;
        if container == Container::TensorDict { self.shape(batch_size) } else { Ok(()) }
    }

    /// Whether an item of this rank has dimensions beyond those that count rows.
    pub fn has_own_dims(&self, rank: usize) -> bool {
        rank > self.batch_dims
    }

    /// Names the dimensions of the TensorDict just opened. Those that count rows keep no name.
    pub fn name_dims(&mut self, names: &[Option<String>]) -> Result<(), BadItem> {
        let own = names.get(self.batch_dims..).unwrap_or_default();
        if own.iter().all(Option::is_none) {
            return Ok(());
        }
        if self.skeleton.last().is_none_or(|&rank| usize::from(rank) != own.len()) {
            return Err(BadItem::WrongNames(names.to_vec()));
        }
        self.skeleton.push(tag::NAMES);
        for name in own {
            match name {
                Some(name) => self.text_key(name)?,
                None => self.skeleton.push(tag::NONE),
            }
        }
        Ok(())
    }

    pub fn close(&mut self) {
        self.depth -= 1;
        self.skeleton.push(tag::END);
    }

    pub fn text_key(&mut self, key: &str) -> Result<(), BadItem> {
        self.skeleton.push(tag::TEXT_KEY);
        self.text(key)
    }

    pub fn integer_key(&mut self, key: i64) {
        self.skeleton.push(tag::INTEGER_KEY);
        self.skeleton.extend(key.to_le_bytes());
    }

    /// Names the type of the one item that follows, until `unwrap`. Only a type that `stacks` can be batched.
    pub fn wrap(&mut self, name: &str, stacks: bool) -> Result<(), BadItem> {
        self.start(if stacks { tag::CLASS } else { tag::OBJECT })?;
        self.depth += 1;
        self.text(name)
    }

    pub fn unwrap(&mut self) {
        self.depth -= 1;
    }
}
