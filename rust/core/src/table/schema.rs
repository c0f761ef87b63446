//! What a table says about itself, and where that puts every byte of its rows.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::compression::Compression;
use super::consumption::Consumption;
use super::header::Identity;
use crate::error::{Error, Result, refuse};
use crate::memory::LINE;
use crate::row::skeleton::{Blank, Node, Skeleton};
use crate::row::{DType, Flat, Key, Kind, MAX_ROW_BYTES, Path, shape};

/// A field wider than this gets a column of its own. The others sit beside the slot's stamp.
const WIDEST_INLINE: usize = 512;
/// A slot's reference to a compressed value: its blob, and that of its key frame.
pub(crate) const PACKED: usize = 32;
pub(crate) const PAGE: usize = 4096;
/// Sixteen nodes of the priority tree.
pub(crate) const TREE_BLOCK: usize = 3 * LINE;

/// What format 1 lacks is left out of a description where it is not used.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// How rows are linked into episodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Episodes {
    /// The first of these that a row has names its stream.
    pub id_keys: Vec<Path>,
    /// Any of these ends an episode.
    pub end_keys: Vec<Path>,
    /// This starts one.
    pub init_key: Path,
    /// Rows must have these.
    pub required: Vec<Path>,
    /// Keys whose `next` value is kept only where it is not the following row's.
    pub store_once: Vec<Path>,
    /// An episode's last row is linked to the first of its stream's next one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub across: bool,
}

/// How a row's several values, such as one error for each agent, become its one priority or rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reduction {
    #[default]
    Max,
    Min,
    Mean,
    Median,
    Sum,
}

/// What a full table goes by to keep its best rows, and not its newest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ranking {
    pub key: Path,
    pub reduction: Reduction,
}

/// What can be chosen until the first write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Rows may differ from each other, and live in the arena.
    pub heterogeneous: bool,
    pub max_bytes: Option<u64>,
    pub episodes: Option<Episodes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranking: Option<Ranking>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consumption: Option<Consumption>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compress: Option<Compression>,
    /// Rows keep their environment and time.
    #[serde(skip_serializing_if = "is_default")]
    pub positions: bool,
    /// The caller's own notes, from which it rebuilds a buffer.
    pub notes: serde_json::Value,
}

impl Settings {
    pub(crate) fn reuses_slots(&self) -> bool {
        self.ranking.is_some() || self.consumption.as_ref().is_some_and(|rules| rules.reuses_slots)
    }
}

/// Element `row` of a field starts `offset + slot * stride` bytes into the body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    pub path: Path,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub width: usize,
    pub offset: usize,
    pub stride: usize,
    /// For a `next` value stored once: the field that holds it in the following row. `offset` is then its
    /// place in the row's blob, for when the following row does not.
    pub follows: Option<usize>,
    /// It is compressed, and `offset` is that of its reference, which each row has even if the field `follows`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub packed: bool,
}

/// Offsets of the optional words in a slot (zero where absent), and of the parts of the body.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub next: usize,
    /// Under a byte budget, the bytes written before the row.
    #[serde(rename = "mark")]
    pub bytes_before: usize,
    /// A 32-bit checksum, then the 32-bit distance to the previous row of the episode.
    pub check: usize,
    pub blob: usize,
    /// Where the references to compressed values start, and how many there are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub packed: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub packs: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub position: usize,
    /// In a grouped queue: the key of the row's group, its arrival and its writer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: usize,
    /// The end of the slot's bytes.
    pub used: usize,
    pub stride: usize,
    pub fields: Vec<Field>,
    pub tree: usize,
    /// In a table that consumes: a word for each slot, and then the tree that counts the unread.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uses: usize,
    pub arena: usize,
}

impl Layout {
    #[inline(always)]
    pub(crate) fn has_arena(&self) -> bool {
        self.blob != 0 || self.packs != 0
    }
}

/// The form of every row of a fixed table. A heterogeneous one has an empty form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Form {
    #[serde(with = "hex::serde")]
    pub skeleton: Vec<u8>,
    pub dims: Vec<u32>,
}

impl Form {
    pub fn of(first: &Flat) -> Self {
        Self { skeleton: first.skeleton.clone(), dims: first.dims.clone() }
    }
}

/// Fixed for good by the first write.
pub(crate) struct Schema {
    pub settings: Settings,
    pub form: Form,
    pub root: Node,
    /// Where every row of a fixed table holds nothing.
    pub blanks: Vec<Blank>,
    pub layout: Layout,
    /// Each field's position in the layout.
    pub positions: HashMap<Vec<Key>, usize>,
}

/// How many blocks each level of the priority tree has, from the leaves up.
fn tree_blocks(capacity: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(capacity.div_ceil(16)), |&blocks| (blocks > 1).then(|| blocks.div_ceil(16)))
}

/// Where one level of the priority tree is in the body.
pub(crate) struct Level {
    pub offset: usize,
    pub blocks: usize,
}

impl Level {
    pub fn all(mut offset: usize, capacity: usize) -> Vec<Self> {
        let level = |blocks| {
            offset += blocks * TREE_BLOCK;
            Self { offset: offset - blocks * TREE_BLOCK, blocks }
        };
        tree_blocks(capacity).map(level).collect()
    }
}

pub(crate) fn not_fixed(path: &Path) -> Error {
    Error::Refused(format!(
        "Cannot store {path}: this storage holds only tensors, arrays and numbers. Nothing was written. \
         For strings and other objects, use ListStorage or LazyStackStorage."
    ))
}

impl Schema {
    pub fn new(identity: Identity, settings: Settings, form: Form) -> Result<Self> {
        let (linked, budgeted) = (settings.episodes.is_some(), settings.max_bytes.is_some());
        if let Some(rules) = &settings.consumption
            && (settings.ranking.is_some() || !rules.is_sound(linked, budgeted))
        {
            refuse!("A table with these settings cannot consume its rows by {rules:?}.");
        }
        if settings.ranking.is_some()
            && (settings.episodes.is_some() || settings.max_bytes.is_some() || settings.positions)
        {
            refuse!("A table that keeps its best rows can have no links, max_bytes or ndim.");
        }
        let (root, mut fields) = match settings.heterogeneous {
            true => (Node::None, Vec::new()),
            false => fields_of(&form)?,
        };
        let positions = fields.iter().map(|field| field.path.0.clone()).zip(0..).collect();
        if let Some(episodes) = settings.episodes.as_ref().filter(|_| !settings.heterogeneous) {
            link_fields(episodes, &mut fields, &positions)?;
        }
        if let Some(compression) = settings.compress.as_ref().filter(|_| !settings.heterogeneous) {
            compression.require_keys(fields.iter().map(|field| &field.path))?;
            fields.iter_mut().for_each(|field| field.packed = compression.covers(&field.path, field.width));
        }
        let Some(layout) = lay_out(identity, &settings, fields) else {
            refuse!("{} rows of this size are more than a file can hold.", identity.capacity);
        };
        let blanks = if settings.heterogeneous { Vec::new() } else { root.blanks() };
        Ok(Self { settings, form, root, blanks, layout, positions })
    }
}

fn fields_of(form: &Form) -> Result<(Node, Vec<Field>)> {
    let skeleton = Skeleton::parse(&form.skeleton)?;
    if skeleton.dims != form.dims.len() {
        return Err(Error::damaged("its fields have the wrong number of sizes"));
    }
    let (mut fields, mut total) = (Vec::new(), 0usize);
    for (leaf, (path, numeric)) in skeleton.leaves.iter().zip(skeleton.paths()) {
        if !numeric {
            return Err(not_fixed(path));
        }
        // A Python float becomes what `torch.tensor` would make of it.
        let dtype =
            if (leaf.kind, leaf.dtype) == (Kind::Number, DType::F64) { DType::F32 } else { leaf.dtype };
        let shape = shape(&[], &form.dims[leaf.dims.clone()]);
        let width = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        total = total.saturating_add(width);
        if total > MAX_ROW_BYTES {
            refuse!("A row is over the limit of {MAX_ROW_BYTES} bytes at {path}. Nothing was written.");
        }
        let path = path.clone();
        fields.push(Field { path, dtype, shape, width, offset: 0, stride: 0, follows: None, packed: false });
    }
    if fields.is_empty() {
        refuse!("Cannot store a row that holds no tensor, array or number. Nothing was written.");
    }
    Ok((skeleton.root, fields))
}

/// Checks that the rows have what `episodes` names, and marks the fields that are stored once.
fn link_fields(
    episodes: &Episodes,
    fields: &mut [Field],
    positions: &HashMap<Vec<Key>, usize>,
) -> Result<()> {
    let present: HashSet<&[Key]> = fields.iter().flat_map(|field| field.path.prefixes()).collect();
    let once: HashSet<&[Key]> = episodes.store_once.iter().map(|key| &key.0[..]).collect();
    for key in episodes.required.iter().chain(&episodes.store_once) {
        if !present.contains(&key.0[..]) {
            refuse!("This buffer needs {key} in its rows, and they lack it. Nothing was written.");
        }
    }
    for own in 0..fields.len() {
        let Field { path, dtype, shape, .. } = fields[own].clone();
        if path.is_next() || !path.prefixes().any(|key| once.contains(key)) {
            continue;
        }
        let next = path.next();
        match positions.get(&next.0).map(|&position| &mut fields[position]) {
            Some(field) if (field.dtype, &field.shape) == (dtype, &shape) => field.follows = Some(own),
            _ => refuse!(
                "store_once needs {next} in the rows, as {} of shape {shape:?} like {path}. Nothing was written.",
                dtype.name()
            ),
        }
    }
    Ok(())
}

/// Part of the format: a table opens only if this gives the layout that its description has.
fn lay_out(identity: Identity, settings: &Settings, mut fields: Vec<Field>) -> Option<Layout> {
    let capacity = identity.capacity as usize;
    let linked = settings.episodes.is_some();
    let mut used = 16;
    let mut word = |present: bool, len: usize| {
        let offset = if present { used } else { 0 };
        used += if present { len } else { 0 };
        offset
    };
    let next = word(linked, 8);
    let bytes_before = word(settings.max_bytes.is_some(), 8);
    let check = word(linked || identity.checksums, 8);
    let blob = word(settings.heterogeneous || fields.iter().any(Field::is_in_blob), 16);
    let packs = fields.iter().filter(|field| field.packed).count()
        + usize::from(settings.heterogeneous && settings.compress.is_some());
    let packed = word(packs > 0, packs * PACKED);
    let position = word(settings.positions, 8);
    let group = word(settings.consumption.as_ref().is_some_and(|rules| rules.grouping().is_some()), 24);

    let mut inline: Vec<_> =
        fields.iter_mut().filter(|field| field.is_plain() && field.width <= WIDEST_INLINE).collect();
    inline.sort_by_key(|field| std::cmp::Reverse(field.dtype.size()));
    let alignment = inline.first().map_or(8, |field| field.dtype.size().max(8));
    used = used.next_multiple_of(alignment);
    let words = used;
    for field in &mut inline {
        field.offset = used;
        used += field.width;
    }
    // Whole cache lines make a draw cheaper, where they fit in 64 bytes a row together with the tree's 13.
    let spare = words + used.next_multiple_of(LINE) - used <= 64 - 13 && used > 3 * LINE / 4;
    let stride = used.next_multiple_of(if spare { LINE } else { alignment });
    inline.iter_mut().for_each(|field| field.stride = stride);
    for (number, field) in fields.iter_mut().filter(|field| field.packed).enumerate() {
        (field.offset, field.stride) = (packed + number * PACKED, stride);
    }

    let (mut end, mut in_blob) = (stride.checked_mul(capacity)?, 0);
    for field in fields.iter_mut().filter(|field| field.stride == 0) {
        if field.follows.is_some() {
            field.offset = in_blob;
            in_blob += field.width;
        } else {
            (field.offset, field.stride) = (end.checked_next_multiple_of(PAGE)?, field.width);
            end = field.offset.checked_add(field.width.checked_mul(capacity)?)?;
        }
    }
    let tree = end.checked_next_multiple_of(LINE)?;
    let end = tree.checked_add(tree_blocks(capacity).sum::<usize>() * TREE_BLOCK)?;
    let counts = tree_blocks(capacity).map(|nodes| nodes.next_multiple_of(16) * 4).sum::<usize>();
    let (uses, stock) =
        settings.consumption.as_ref().map_or((0, 0), |_| (end, capacity.next_multiple_of(16) * 8 + counts));
    let arena = end.checked_add(stock)?.checked_next_multiple_of(PAGE)?;
    (arena < 1 << 46).then_some(Layout {
        next,
        bytes_before,
        check,
        blob,
        packed,
        packs,
        position,
        group,
        uses,
        used,
        stride,
        fields,
        tree,
        arena,
    })
}

impl Field {
    #[inline(always)]
    pub(crate) fn at(&self, slot: usize) -> usize {
        self.offset + slot * self.stride
    }

    /// Whether each row has the value itself, at `at`.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.follows.is_none() && !self.packed
    }

    /// Whether the value is in the row's blob, unless the following row has it.
    pub(crate) fn is_in_blob(&self) -> bool {
        self.follows.is_some() && !self.packed
    }

    pub(crate) fn is_column(&self) -> bool {
        self.is_plain() && self.width > WIDEST_INLINE
    }
}
