//! A row's skeleton: its containers, keys, dtypes and ranks, without sizes or data.
//!
//! Rows that differ only in their sizes have the same skeleton bytes, so one parse serves them all.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dtype::DType;
use crate::error::{Error, Result};

pub const MAX_DEPTH: usize = 64;
/// Containers and leaves in one row.
pub(crate) const MAX_NODES: usize = 1 << 20;

/// The bytes that start each item of a skeleton. A leaf starts with `LEAF` plus its kind.
pub(crate) mod tag {
    pub const END: u8 = 0;
    pub const NONE: u8 = 1;
    pub const LIST: u8 = 2;
    pub const TUPLE: u8 = 3;
    pub const DICT: u8 = 4;
    pub const TENSORDICT: u8 = 5;
    pub const CLASS: u8 = 6;
    pub const OBJECT: u8 = 7;
    pub const TEXT_KEY: u8 = 8;
    pub const INTEGER_KEY: u8 = 9;
    pub const NAMES: u8 = 10;
    pub const LEAF: u8 = 16;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Key {
    Text(Arc<str>),
    Integer(i64),
}

/// The keys and positions that lead from a row to something in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Path(pub Vec<Key>);

impl Path {
    pub fn of(keys: &[&str]) -> Self {
        Self(keys.iter().map(|&key| Key::Text(key.into())).collect())
    }

    /// The same path under `"next"`.
    pub(crate) fn next(&self) -> Self {
        Self([&Self::of(&["next"]).0[..], &self.0].concat())
    }

    pub(crate) fn is_next(&self) -> bool {
        matches!(&self.0[..], [Key::Text(first), _, ..] if &**first == "next")
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|key| matches!(key, Key::Text(own) if &**own == name))
    }

    /// Itself and each path that leads to it, shortest first.
    pub(crate) fn prefixes(&self) -> impl Iterator<Item = &[Key]> {
        (0..=self.0.len()).map(|len| &self.0[..len])
    }
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let show = |key: &Key| match key {
            Key::Text(text) => format!("{text:?}"),
            Key::Integer(position) => position.to_string(),
        };
        match &self.0[..] {
            [] => write!(out, "the row"),
            [Key::Integer(position)] => write!(out, "item {position}"),
            [key] => write!(out, "{}", show(key)),
            keys => write!(out, "({})", keys.iter().map(show).collect::<Vec<_>>().join(", ")),
        }
    }
}

/// What a leaf was in Python. The order is part of the file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tensor,
    Array,
    /// A NumPy scalar.
    Scalar,
    /// A Python bool, int or float.
    Number,
    Text,
    Bytes,
    Pickle,
    /// Several rows' leaves in one array. Never stored.
    Batch,
}

impl Kind {
    const STORED: [Self; 7] =
        [Self::Tensor, Self::Array, Self::Scalar, Self::Number, Self::Text, Self::Bytes, Self::Pickle];

    pub(crate) fn is_numeric(self) -> bool {
        !matches!(self, Self::Text | Self::Bytes | Self::Pickle)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    List,
    Tuple,
    Dict,
    TensorDict,
}

#[derive(Clone, Debug)]
pub(crate) struct Leaf {
    pub kind: Kind,
    pub dtype: DType,
    /// Its position among the row's leaves.
    pub index: usize,
    /// Where its shape is among the row's sizes.
    pub dims: Range<usize>,
}

/// The names of a TensorDict's last dimensions, which are the row's own. None if it names none of them.
pub type Names = Option<Arc<[Option<Arc<str>>]>>;

/// A place in a row that has no leaf: None, or an empty container.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Blank {
    pub path: Path,
    pub is_none: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Node {
    None,
    Leaf(Leaf),
    /// `dims` locates a TensorDict's batch size. The keys of a list or tuple are its positions.
    Branch {
        container: Container,
        dims: Range<usize>,
        names: Names,
        entries: Vec<(Key, Node)>,
    },
    /// A named type around a container, such as a tensorclass. A batch of them is one of them.
    Class(Arc<str>, Box<Node>),
    /// A named type that is rebuilt from its contents and never stacked, such as a set.
    Object(Arc<str>, Box<Node>),
}

impl Node {
    pub fn child(&self, key: &Key) -> Option<&Node> {
        match self {
            Self::Branch { entries, .. } => entries.iter().find(|(own, _)| own == key).map(|(_, node)| node),
            Self::Class(_, inner) => inner.child(key),
            _ => None,
        }
    }

    /// Calls `visit` with each node that has nothing under it, its path, and whether it is in an `Object`.
    fn walk(&self, path: &mut Path, in_object: bool, visit: &mut impl FnMut(&Self, &Path, bool)) {
        match self {
            Self::Branch { entries, .. } if !entries.is_empty() => {
                for (key, node) in entries {
                    path.0.push(key.clone());
                    node.walk(path, in_object, visit);
                    path.0.pop();
                }
            }
            Self::Class(_, inner) => inner.walk(path, in_object, visit),
            Self::Object(_, inner) => inner.walk(path, true, visit),
            _ => visit(self, path, in_object),
        }
    }

    pub fn blanks(&self) -> Vec<Blank> {
        let mut blanks = Vec::new();
        self.walk(&mut Path::default(), false, &mut |node, path, _| {
            if !matches!(node, Self::Leaf(_)) {
                blanks.push(Blank { path: path.clone(), is_none: matches!(node, Self::None) });
            }
        });
        blanks
    }
}

/// If a row has entries of these names, only they count: others may be derived anew for each batch.
const OBSERVED: [&str; 6] = ["observation", "observations", "observation_vector", "obs", "pixels", "state"];
const COMPUTED: [&str; 4] = ["reward", "state_value", "state_action_value", "policy_version"];

/// An entry that a row has both at its root and under `next`.
pub(crate) struct NextPair {
    pub name: u64,
    /// Its two leaves.
    pub leaves: [usize; 2],
    pub is_float: bool,
}

pub(crate) struct Skeleton {
    pub bytes: Vec<u8>,
    pub root: Node,
    pub leaves: Vec<Leaf>,
    /// How many sizes a row with this skeleton has.
    pub dims: usize,
    paths: OnceCell<Vec<(Path, bool)>>,
    blanks: OnceCell<Vec<Blank>>,
    by_path: OnceCell<HashMap<Path, usize>>,
    next_pairs: OnceCell<Vec<NextPair>>,
}

impl Skeleton {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let mut parser = Parser { rest: bytes, leaves: Vec::new(), dims: 0, nodes: 0 };
        match parser.node(0) {
            Some(root) if parser.rest.is_empty() => {
                let Parser { leaves, dims, .. } = parser;
                Ok(Self {
                    bytes: bytes.to_vec(),
                    root,
                    leaves,
                    dims,
                    paths: OnceCell::new(),
                    blanks: OnceCell::new(),
                    by_path: OnceCell::new(),
                    next_pairs: OnceCell::new(),
                })
            }
            _ => Err(Error::damaged("the description of a row cannot be read")),
        }
    }

    /// `parse`, remembering the last few skeletons of this thread, of which one may be large.
    pub fn cached(bytes: &[u8]) -> Result<Rc<Self>> {
        thread_local! {
            static RECENT: RefCell<Vec<Rc<Skeleton>>> = const { RefCell::new(Vec::new()) };
        }
        RECENT.with_borrow_mut(|recent| {
            if let Some(known) = recent.iter().find(|known| known.bytes == bytes) {
                return Ok(known.clone());
            }
            let parsed = Rc::new(Self::parse(bytes)?);
            recent.retain(|known| known.bytes.len() <= 1 << 16);
            recent.truncate(15);
            recent.insert(0, parsed.clone());
            Ok(parsed)
        })
    }

    /// Each leaf's path, and whether it could be a fixed field.
    pub fn paths(&self) -> &[(Path, bool)] {
        self.paths.get_or_init(|| {
            let mut paths = Vec::new();
            self.root.walk(&mut Path::default(), false, &mut |node, path, in_object| {
                if let Node::Leaf(leaf) = node {
                    paths.push((path.clone(), leaf.kind.is_numeric() && !in_object));
                }
            });
            paths
        })
    }

    pub fn blanks(&self) -> &[Blank] {
        self.blanks.get_or_init(|| self.root.blanks())
    }

    /// The entries that can show whether one row goes on where another stopped.
    pub fn next_pairs(&self) -> &[NextPair] {
        self.next_pairs.get_or_init(|| {
            let pair = |(own, (path, _)): (&Leaf, &(Path, bool))| {
                let next = self.find(&path.next()).filter(|next| next.dtype == own.dtype)?;
                let name = xxh3_64_with_seed(path.to_string().as_bytes(), own.dtype as u64);
                let is_float = matches!(own.dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
                (own.dtype != DType::Bool && !COMPUTED.iter().any(|name| path.has(name)))
                    .then_some(NextPair { name, leaves: [own.index, next.index], is_float })
            };
            let first = |only_observed: bool| -> Vec<_> {
                let counts = |path: &Path| !only_observed || OBSERVED.iter().any(|name| path.has(name));
                let entries = self.leaves.iter().zip(self.paths()).filter(|(_, (path, _))| counts(path));
                entries.filter_map(pair).take(16).collect()
            };
            Some(first(true)).filter(|observed| !observed.is_empty()).unwrap_or_else(|| first(false))
        })
    }

    pub fn find(&self, path: &Path) -> Option<&Leaf> {
        if self.leaves.len() > 32 {
            let index = || self.paths().iter().map(|(path, _)| path.clone()).zip(0..).collect();
            return self.by_path.get_or_init(index).get(path).map(|&leaf| &self.leaves[leaf]);
        }
        let mut node = path.0.iter().try_fold(&self.root, Node::child)?;
        if let Node::Object(_, inner) = node {
            node = inner;
        }
        if let Node::Leaf(leaf) = node { Some(leaf) } else { None }
    }
}

struct Parser<'a> {
    rest: &'a [u8],
    leaves: Vec<Leaf>,
    dims: usize,
    nodes: usize,
}

impl Parser<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.take().map(u8::from_le_bytes)
    }

    fn text(&mut self) -> Option<Arc<str>> {
        let len = u16::from_le_bytes(self.take()?);
        std::str::from_utf8(self.rest.split_off(..usize::from(len))?).ok().map(Arc::from)
    }

    fn rank(&mut self) -> Option<Range<usize>> {
        let start = self.dims;
        self.dims += usize::from(self.byte()?);
        Some(start..self.dims)
    }

    fn name(&mut self) -> Option<Option<Arc<str>>> {
        match self.byte()? {
            tag::NONE => Some(None),
            tag::TEXT_KEY => self.text().map(Some),
            _ => None,
        }
    }

    fn branch(&mut self, container: Container, depth: usize) -> Option<Node> {
        let dims = if container == Container::TensorDict { self.rank()? } else { 0..0 };
        let mut names = None;
        if !dims.is_empty() && *self.rest.first()? == tag::NAMES {
            self.byte()?;
            names = Some(dims.clone().map(|_| self.name()).collect::<Option<_>>()?);
        }
        let mut entries = Vec::new();
        while *self.rest.first()? != tag::END {
            let key = match container {
                Container::List | Container::Tuple => Key::Integer(entries.len() as i64),
                _ => match self.byte()? {
                    tag::TEXT_KEY => Key::Text(self.text()?),
                    tag::INTEGER_KEY => Key::Integer(i64::from_le_bytes(self.take()?)),
                    _ => return None,
                },
            };
            entries.push((key, self.node(depth + 1)?));
        }
        self.byte()?;
        Some(Node::Branch { container, dims, names, entries })
    }

    fn node(&mut self, depth: usize) -> Option<Node> {
        self.nodes += 1;
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return None;
        }
        match self.byte()? {
            tag::NONE => Some(Node::None),
            tag::LIST => self.branch(Container::List, depth),
            tag::TUPLE => self.branch(Container::Tuple, depth),
            tag::DICT => self.branch(Container::Dict, depth),
            tag::TENSORDICT => self.branch(Container::TensorDict, depth),
            tag::CLASS => Some(Node::Class(self.text()?, self.node(depth + 1)?.into())),
            tag::OBJECT => Some(Node::Object(self.text()?, self.node(depth + 1)?.into())),
            other => {
                let kind = *Kind::STORED.get(usize::from(other.checked_sub(tag::LEAF)?))?;
                let dtype = *DType::ALL.get(usize::from(self.byte()?))?;
                let leaf = Leaf { kind, dtype, index: self.leaves.len(), dims: self.rank()? };
                let sound = match kind {
                    Kind::Tensor | Kind::Array => true,
                    Kind::Scalar => leaf.dims.is_empty(),
                    Kind::Number => {
                        leaf.dims.is_empty() && matches!(dtype, DType::Bool | DType::I64 | DType::F64)
                    }
                    _ => leaf.dims.len() == 1 && dtype == DType::U8,
                };
                self.leaves.push(leaf.clone());
                sound.then_some(Node::Leaf(leaf))
            }
        }
    }
}
