//! Making one batch of heterogeneous rows: stacked, padded, jagged, or row by row.

use std::collections::HashMap;

use super::ragged::{Ragged, Row};
use super::request::Collation;
use crate::error::{Result, refuse};
use crate::row::skeleton::{Leaf, Names, Node};
use crate::row::{Array, Container, DType, Key, Kind, Number, Path, Value, shape};

/// What each skeleton of the batch has at one path.
type Nodes<'a> = Vec<Option<&'a Node>>;

/// One row's leaf at that path, and its shape.
type Cell<'a> = Option<(&'a Leaf, &'a [u32])>;

pub(super) struct Collator<'a> {
    source: &'a Ragged<'a>,
    batch: &'a [usize],
    collation: Collation,
    /// Which skeletons the batch's rows have. Rows that were turned down may have left others.
    used: Vec<bool>,
    path: Path,
    masks: Vec<(Path, Array<'static>)>,
}

impl<'a> Collator<'a> {
    pub fn new(source: &'a Ragged<'a>, batch: &'a [usize], collation: Collation) -> Self {
        let mut used = vec![false; source.skeletons.len()];
        source.rows.iter().for_each(|row| used[row.group] = true);
        Self { source, batch, collation, used, path: Path::default(), masks: Vec::new() }
    }

    pub fn run(mut self) -> Result<(Value<'static>, Option<Value<'static>>)> {
        let roots: Nodes = self
            .source
            .skeletons
            .iter()
            .zip(&self.used)
            .map(|(known, used)| used.then_some(&known.root))
            .collect();
        let stacks = match self.collation {
            Collation::Rows => false,
            Collation::Stacked => self.agree(&roots, false),
            _ => true,
        };
        if !stacks || self.source.rows.is_empty() {
            return Ok((self.each(&roots)?, None));
        }
        let mut value = self.merge(&roots)?;
        if !matches!(self.collation, Collation::Padded { .. }) {
            return Ok((value, None));
        }
        let (mut paths, masks): (Vec<Path>, Vec<Array>) = std::mem::take(&mut self.masks).into_iter().unzip();
        let mut masks = masks.into_iter().map(|mask| Value::Leaf(Kind::Batch, mask));
        if paths.first().is_some_and(|path| path.0.is_empty()) {
            return Ok((value, masks.next()));
        }
        let mut apart = None;
        let home = match value {
            Value::Branch { container: Container::Dict | Container::TensorDict, .. } => {
                paths.iter_mut().for_each(|path| path.0.insert(0, Key::Text("masks".into())));
                &mut value
            }
            _ => apart.insert(Value::Branch {
                container: Container::Dict,
                batch_size: Vec::new(),
                names: None,
                entries: Vec::new(),
            }),
        };
        let mut masks: Vec<_> = paths.iter().map(|path| &path.0[..]).zip(masks).collect();
        if let Err(place) = home.insert_all(&mut masks, false) {
            let path = Path(place[1..].to_vec());
            refuse!("Cannot put the mask of {path} under \"masks\": the rows have something there.");
        }
        Ok((value, apart))
    }

    fn is_missing(&self, nodes: &Nodes) -> bool {
        nodes.iter().zip(&self.used).any(|(node, &used)| used && node.is_none())
    }

    fn cells(&self, nodes: &Nodes<'a>) -> Vec<Cell<'a>> {
        let cell = |row: &'a Row| match nodes[row.group] {
            Some(Node::Leaf(leaf)) => Some((leaf, &self.source.dims(row)[leaf.dims.clone()])),
            _ => None,
        };
        self.source.rows.iter().map(cell).collect()
    }

    /// The sizes that the TensorDicts at this path have in common, and whether they have any others.
    fn shared_batch_size(&self, nodes: &Nodes<'a>) -> (&'a [u32], bool) {
        let mut sizes = self.source.rows.iter().map(|row| match nodes[row.group] {
            Some(Node::Branch { dims, .. }) => &self.source.dims(row)[dims.clone()],
            _ => &[],
        });
        let first = sizes.next().unwrap_or_default();
        if sizes.all(|own| own == first) { (first, false) } else { (&[], true) }
    }

    /// Whether the rows have the same keys, dtypes and shapes here. A TensorDict can also stack other things.
    fn agree(&self, nodes: &Nodes<'a>, in_tensordict: bool) -> bool {
        match Shape::of(nodes) {
            _ if self.is_missing(nodes) => false,
            Shape::Leaves => {
                let cells = self.cells(nodes);
                let like = |cell: &Cell| cell.map(|(leaf, dims)| (leaf.dtype, dims.len()));
                let same = |cell: &Cell| {
                    like(cell) == like(&cells[0]) && cell.map(|cell| cell.1) == cells[0].map(|cell| cell.1)
                };
                cells.iter().all(same)
                    && cells.iter().flatten().all(|(leaf, _)| matches!(leaf.kind, Kind::Tensor | Kind::Array))
            }
            Shape::Branches(container) => {
                !self.shared_batch_size(nodes).1
                    && children(nodes)
                        .all(|(_, nodes)| self.agree(&nodes, container == Container::TensorDict))
            }
            Shape::Classes => self.agree(&inner(nodes), false),
            Shape::Nones => true,
            Shape::Other => in_tensordict && nodes.iter().flatten().all(|node| is_non_tensor(node)),
        }
    }

    fn each(&self, nodes: &Nodes) -> Result<Value<'static>> {
        let value = |row: &Row| nodes[row.group].map_or(Ok(Value::None), |node| self.source.value(row, node));
        self.source.rows.iter().map(value).collect::<Result<_>>().map(Value::Rows)
    }

    fn merge(&mut self, nodes: &Nodes<'a>) -> Result<Value<'static>> {
        match Shape::of(nodes) {
            Shape::Leaves => self.leaves(&self.cells(nodes)),
            Shape::Branches(container) => {
                // In a layout the rows' own batch sizes could differ, so they never count.
                let stacked = matches!(self.collation, Collation::Stacked);
                let batch_size =
                    shape(self.batch, if stacked { self.shared_batch_size(nodes).0 } else { &[] });
                let names = shared_names(nodes).filter(|_| batch_size.len() > self.batch.len());
                let mut entries = Vec::new();
                for (key, nodes) in children(nodes) {
                    self.path.0.push(key.clone());
                    entries.push((key, self.merge(&nodes)?));
                    self.path.0.pop();
                }
                Ok(Value::Branch { container, batch_size, names, entries })
            }
            Shape::Classes => match nodes.iter().flatten().next() {
                Some(Node::Class(name, _)) => {
                    Ok(Value::Named(name.clone(), self.merge(&inner(nodes))?.into()))
                }
                _ => self.each(nodes),
            },
            Shape::Nones if !self.path.0.is_empty() => Ok(Value::None),
            _ => self.each(nodes),
        }
    }

    fn leaves(&mut self, cells: &[Cell]) -> Result<Value<'static>> {
        let Some((first, first_dims)) = cells.iter().flatten().next().copied() else {
            return Ok(Value::None);
        };
        let (dtype, mut widest) = (first.dtype, first_dims.to_vec());
        // One more than the last dimension in which the rows differ.
        let mut ragged = 0;
        for &(leaf, dims) in cells.iter().flatten() {
            if (leaf.dtype, dims.len()) != (dtype, widest.len()) {
                refuse!(
                    "Cannot collate {}: one row has {} of shape {first_dims:?}, and another {} of shape {dims:?}. \
                     Sample without a layout to get the rows as they are.",
                    self.path,
                    dtype.name(),
                    leaf.dtype.name()
                );
            }
            for (dim, &size) in dims.iter().enumerate().filter(|&(dim, &size)| size != first_dims[dim]) {
                (ragged, widest[dim]) = (ragged.max(dim + 1), widest[dim].max(size));
            }
        }
        let missing = cells.iter().any(Option::is_none);
        let one_value = !missing && ragged == 0 && matches!(widest[..], [] | [1]);
        if matches!(self.collation, Collation::Jagged) && !one_value {
            return self.jagged(cells, dtype, &widest, ragged);
        }
        let mut array = Array::new(dtype, shape(self.batch, &widest))?;
        let width = array.data.len() / cells.len();
        let (mut pad, mut left) = (vec![0; dtype.size()], false);
        if let Collation::Padded { value, left: side } = self.collation {
            left = side;
            let padded = (missing || ragged > 0) && dtype != DType::Bool && value != Number::Int(0);
            if padded && dtype.encode(value, true, &mut pad).is_none() {
                refuse!("Cannot pad {} with {value}: it is {}.", self.path, dtype.name());
            }
            let covered = ragged.max(1).min(widest.len());
            let mut mask = Array::new(DType::Bool, shape(self.batch, &widest[..covered]))?;
            let (each, ones) = (mask.data.len() / cells.len(), vec![1; mask.data.len() / cells.len()]);
            mask.data.fill(0);
            for (index, cell) in cells.iter().enumerate() {
                cell.inspect(|(_, dims)| {
                    place(
                        &ones,
                        &dims[..covered],
                        &widest[..covered],
                        left,
                        1,
                        &mut mask.data[index * each..][..each],
                    )
                });
            }
            self.masks.push((self.path.clone(), mask));
        }
        let mut scratch = Vec::new();
        for (index, (row, cell)) in self.source.rows.iter().zip(cells).enumerate() {
            let into = &mut array.data[index * width..][..width];
            let Some((leaf, dims)) = *cell else {
                fill(into, &pad);
                continue;
            };
            let len = dims.iter().map(|&size| size as usize).product::<usize>() * dtype.size();
            if ragged <= 1 {
                let (before, after) = into.split_at_mut(if left { width - len } else { len });
                let (data, rest) = if left { (after, before) } else { (before, after) };
                self.source.copy_leaf(row, leaf, data)?;
                fill(rest, &pad);
            } else {
                scratch.resize(len, 0);
                self.source.copy_leaf(row, leaf, &mut scratch)?;
                fill(into, &pad);
                place(&scratch, dims, &widest, left, dtype.size(), into);
            }
        }
        Ok(Value::Leaf(Kind::Batch, array))
    }

    fn jagged(&self, cells: &[Cell], dtype: DType, widest: &[u32], ragged: usize) -> Result<Value<'static>> {
        if ragged > 1 || self.batch.len() > 1 {
            refuse!(
                "Cannot make {} jagged: only the first dimension of the rows of a flat batch may differ. \
                 Use layout=\"padded\".",
                self.path
            );
        }
        let length = |cell: &Cell| cell.map_or(0, |(_, dims)| dims.first().map_or(1, |&size| size as usize));
        let rest = widest.get(1..).unwrap_or_default();
        let mut values = Array::new(dtype, shape(&[cells.iter().map(length).sum()], rest))?;
        let step = rest.iter().map(|&size| size as usize).product::<usize>() * dtype.size();
        let mut ends = vec![0];
        for (row, cell) in self.source.rows.iter().zip(cells) {
            let (start, end) = (ends[ends.len() - 1], ends[ends.len() - 1] + length(cell));
            cell.map_or(Ok(()), |(leaf, _)| {
                self.source.copy_leaf(row, leaf, &mut values.data[start * step..end * step])
            })?;
            ends.push(end);
        }
        Ok(Value::Jagged {
            values,
            offsets: Array::integers(&[ends.len()], ends.iter().map(|&end| end as u64))?,
        })
    }
}

/// What the rows that have something at a path have in common there.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Leaves,
    Branches(Container),
    Classes,
    Nones,
    Other,
}

impl Shape {
    fn of(nodes: &Nodes) -> Self {
        let mut present = nodes.iter().flatten();
        let Some(first) = present.next() else { return Self::Other };
        let alike = |node: &&Node| match (first, node) {
            (Node::Leaf(_), Node::Leaf(leaf)) => leaf.kind.is_numeric(),
            (
                Node::Branch { container: one, entries: these, .. },
                Node::Branch { container: other, entries: those, .. },
            ) => {
                one == other
                    && (matches!(one, Container::Dict | Container::TensorDict) || these.len() == those.len())
            }
            (Node::Class(one, _), Node::Class(other, _)) => one == other,
            (Node::None, Node::None) => true,
            _ => false,
        };
        match first {
            _ if !(alike(first) && present.all(alike)) => Self::Other,
            Node::Leaf(_) => Self::Leaves,
            Node::Branch { container, .. } => Self::Branches(*container),
            Node::Class(..) => Self::Classes,
            _ => Self::Nones,
        }
    }
}

/// The names that all the TensorDicts at one path give their dimensions, if they agree.
fn shared_names(nodes: &Nodes) -> Names {
    let mut all = nodes.iter().flatten().map(|node| match node {
        Node::Branch { names, .. } => names.as_ref(),
        _ => None,
    });
    let first = all.next()??;
    all.all(|names| names == Some(first)).then(|| first.clone())
}

fn is_non_tensor(node: &Node) -> bool {
    matches!(node, Node::Object(name, _) if name.starts_with("non_tensor"))
}

fn inner<'a>(nodes: &Nodes<'a>) -> Nodes<'a> {
    let unwrap = |node: &'a Node| if let Node::Class(_, inner) = node { Some(&**inner) } else { None };
    nodes.iter().map(|node| node.and_then(unwrap)).collect()
}

/// Every key that any of the containers has, in order of first appearance, with what each has under it.
fn children<'a>(nodes: &Nodes<'a>) -> impl Iterator<Item = (Key, Nodes<'a>)> + use<'a> {
    // For each key, only the skeletons that have it: listing all for every key could take their product.
    let mut found: Vec<(&Key, Vec<(usize, &Node)>)> = Vec::new();
    let mut places = HashMap::new();
    for (group, node) in nodes.iter().enumerate() {
        let Some(Node::Branch { entries, .. }) = node else { continue };
        for (key, child) in entries {
            let place =
                if nodes.len() == 1 { found.len() } else { *places.entry(key).or_insert(found.len()) };
            if place == found.len() {
                found.push((key, Vec::new()));
            }
            found[place].1.push((group, child));
        }
    }
    let groups = nodes.len();
    found.into_iter().map(move |(key, owners)| {
        let mut under = vec![None; groups];
        owners.into_iter().for_each(|(group, child)| under[group] = Some(child));
        (key.clone(), under)
    })
}

fn fill(into: &mut [u8], element: &[u8]) {
    match *element {
        [first, ..] if element.iter().all(|&byte| byte == first) => into.fill(first),
        [a, b, c, d] => into.as_chunks_mut().0.fill([a, b, c, d]),
        [a, b, c, d, e, f, g, h] => into.as_chunks_mut().0.fill([a, b, c, d, e, f, g, h]),
        _ => into.chunks_exact_mut(element.len()).for_each(|each| each.copy_from_slice(element)),
    }
}

/// Copies an array of shape `own` into one of shape `widest`: at the start of each dimension, or with `left`
/// padding at the end of the first.
fn place(from: &[u8], own: &[u32], widest: &[u32], left: bool, size: usize, into: &mut [u8]) {
    let bytes = |dims: &[u32]| dims.iter().map(|&size| size as usize).product::<usize>() * size;
    let Some((&count, rest)) = own.split_first() else { return into.copy_from_slice(&from[..size]) };
    let (step, wide_step) = (bytes(rest), bytes(&widest[1..]));
    let into = &mut into[if left { (widest[0] - count) as usize * wide_step } else { 0 }..];
    if step == wide_step || step == 0 {
        return into[..count as usize * step].copy_from_slice(&from[..count as usize * step]);
    }
    for index in 0..count as usize {
        place(
            &from[index * step..],
            rest,
            &widest[1..],
            false,
            size,
            &mut into[index * wide_step..][..wide_step],
        );
    }
}
