//! A group of elementwise instructions, run on one block of positions at a time.
//!
//! Values between instructions stay in *registers*: blocks of scratch memory that fit in the first-level
//! cache. Contiguous floats and integers are read and written where they are; other views go through a
//! register.

use std::collections::HashMap;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::memory::{Context, Memory, prefetch};
use super::operators::{CHUNK, Ints, apply};
use crate::access::Access;
use crate::schedule::fusible;
use crate::simplify::Numbered;
use crate::tape::{DType, Instruction, MapOp, Operand};
use crate::validate::is_int;

const BLOCK: usize = 512;
/// The operations times elements from which threads share a kernel, and from which it is worth waking them.
const SHARED_WORK: usize = 1 << 16;
const WAKING_WORK: usize = 1 << 21;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Node {
    Load(Access),
    Float(u32),
    Int(i64),
    Op(MapOp, Ints, Vec<usize>),
}

/// A group as a graph: its loads see the memory as it was before the group, and its stores come last.
#[derive(Default)]
struct Graph {
    nodes: Vec<Node>,
    numbers: HashMap<Node, usize>,
    stores: Vec<(Access, usize)>,
}

impl Graph {
    fn new(group: &[Numbered]) -> Self {
        let (mut graph, mut stored) = (Self::default(), HashMap::<Access, usize>::new());
        for (_, instruction) in group {
            let Instruction::Map { op, out, inputs } = instruction else { continue };
            let mut operands = Vec::new();
            for input in inputs {
                operands.push(match input {
                    Operand::View(view) => match stored.get(&Access::of(view)) {
                        Some(&store) => graph.stores[store].1,
                        None => graph.add(Node::Load(Access::of(view))),
                    },
                    Operand::Float(bits) => graph.add(Node::Float(*bits)),
                    Operand::Int(value) => graph.add(Node::Int(*value)),
                });
            }
            let ints =
                Ints { result: out.dtype == DType::Int64, operands: inputs.last().is_some_and(is_int) };
            let copies = *op == MapOp::Copy && ints.result == ints.operands;
            let mut value = if copies { operands[0] } else { graph.add(Node::Op(*op, ints, operands)) };
            if out.dtype == DType::Bool && !graph.is_flag(value) {
                let zero = graph.add(Node::Float(0));
                value = graph.add(Node::Op(
                    MapOp::Ne,
                    Ints { result: false, operands: false },
                    vec![value, zero],
                ));
            }
            let store = *stored.entry(Access::of(out)).or_insert(graph.stores.len());
            if store == graph.stores.len() {
                graph.stores.push((Access::of(out), value));
            }
            graph.stores[store].1 = value;
        }
        graph
    }

    fn add(&mut self, node: Node) -> usize {
        *self.numbers.entry(node).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    /// Whether a value is known to be 0 or 1.
    fn is_flag(&self, node: usize) -> bool {
        matches!(
            self.nodes[node],
            Node::Load(Access { dtype: DType::Bool, .. })
                | Node::Op(MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le, ..)
        )
    }

    fn is_int(&self, node: usize) -> bool {
        matches!(
            self.nodes[node],
            Node::Int(_)
                | Node::Load(Access { dtype: DType::Int64, .. })
                | Node::Op(_, Ints { result: true, .. }, _)
        )
    }
}

/// Where a block of values is: `offset + step * position` bytes into a buffer, or into the scratch memory.
#[derive(Clone, Copy, Default)]
struct Place {
    buffer: usize,
    offset: usize,
    /// Zero for a register.
    step: usize,
    /// It is a register of one chunk, which stands for all.
    repeats: bool,
}

impl Place {
    /// An array whose elements are already what the operations take.
    fn within(access: &Access) -> Option<Self> {
        let step = access.dtype.size();
        (access.is_dense() && access.dtype != DType::Bool).then_some(Self {
            buffer: access.buffer,
            offset: access.offset * step,
            repeats: false,
            step,
        })
    }
}

/// A view that goes through a register.
struct Route {
    access: Access,
    /// Each position's element, if the view is small and its runs are too short to be worth a loop each.
    offsets: Vec<u32>,
}

impl Route {
    fn new(access: &Access) -> Self {
        let (run, count) = (access.inner().0, access.count());
        let is_listed =
            run < 24 && (run + 1..=1 << 14).contains(&count) && u32::try_from(access.bytes().end).is_ok();
        let offsets = access.offsets().take(if is_listed { count } else { 0 }).map(|offset| offset as u32);
        Self { access: access.clone(), offsets: offsets.collect() }
    }
}

enum Action {
    Float(f32, Place),
    Int(i64, Place),
    Load(Route, Place),
    Store(Place, Route),
    Apply(MapOp, Ints, [Place; 3], Place),
}

pub(crate) struct Map {
    count: usize,
    /// What is the same for every block, and so is done once.
    setup: Vec<Action>,
    body: Vec<Action>,
    /// The contiguous arrays. Each action of a block prefetches the next block of one of them.
    streams: Vec<Place>,
    scratch_bytes: usize,
    /// The positions do not affect each other, so threads may share them.
    independent: bool,
}

impl Map {
    pub fn new(group: &[Numbered], outlives: impl Fn(usize) -> bool) -> Self {
        let count = group[0].1.out().map_or(0, |out| out.count());
        let mut graph = Graph::new(group);
        graph.stores.retain(|(access, _)| outlives(access.buffer));
        let Graph { nodes, stores, .. } = &graph;

        // The last node that reads each, with the stores after all nodes. None if it is dead.
        let mut last_use = vec![None; nodes.len()];
        let mut stores_of = vec![Vec::new(); nodes.len()];
        for (access, node) in stores {
            last_use[*node] = Some(nodes.len());
            stores_of[*node].push(access);
        }
        let mut loads = HashMap::<usize, Vec<usize>>::new();
        for (number, node) in nodes.iter().enumerate().rev() {
            match node {
                Node::Op(_, _, operands) if last_use[number].is_some() => {
                    operands.iter().for_each(|&operand| _ = last_use[operand].get_or_insert(number));
                }
                Node::Load(access) => loads.entry(access.buffer).or_default().push(number),
                _ => {}
            }
        }
        let is_written = |load: &Access| stores.iter().any(|(store, _)| store.may_overlap(load));

        let independent = fusible(&group[0].1).is_some();
        let mut map = Self {
            count,
            setup: Vec::new(),
            body: Vec::new(),
            streams: Vec::new(),
            scratch_bytes: 0,
            independent,
        };
        let mut places = vec![Place::default(); nodes.len()];
        // Free registers of floats and of integers; and whether each node has one that is freed when it dies.
        let (mut free, mut borrows) = ([Vec::new(), Vec::new()], vec![false; nodes.len()]);
        let mut late = Vec::new();
        for (number, node) in nodes.iter().enumerate().filter(|&(number, _)| last_use[number].is_some()) {
            let mut targets = stores_of[number].clone();
            let in_memory = match node {
                // A value that is stored at the end must not have been overwritten by then.
                Node::Load(access) => {
                    Place::within(access).filter(|_| targets.is_empty() || !is_written(access))
                }
                Node::Op(..) => {
                    let is_needed = |target: &Access| {
                        loads.get(&target.buffer).into_iter().flatten().any(|&load| {
                            matches!(&nodes[load], Node::Load(access) if access.may_overlap(target) && last_use[load] >= Some(number + usize::from(access == target)))
                        })
                    };
                    let direct = targets.iter().position(|to| Place::within(to).is_some() && !is_needed(to));
                    direct.and_then(|target| Place::within(targets.remove(target)))
                }
                _ => None,
            };
            let constant = match node {
                Node::Load(access) => access.repeats_within(BLOCK) && !is_written(access),
                Node::Op(..) => false,
                _ => true,
            };
            let repeats = constant && !matches!(node, Node::Load(access) if !access.repeats_within(CHUNK));
            let (int, repeats) = (graph.is_int(number), repeats && targets.is_empty());
            borrows[number] = in_memory.is_none() && !constant;
            let reused = if borrows[number] { free[usize::from(int)].pop() } else { None };
            let place = in_memory.or(reused).unwrap_or_else(|| map.new_register(int, repeats));
            places[number] = place;
            let actions = if constant { &mut map.setup } else { &mut map.body };
            match node {
                Node::Float(bits) => actions.push(Action::Float(f32::from_bits(*bits), place)),
                Node::Int(value) => actions.push(Action::Int(*value, place)),
                Node::Load(access) if in_memory.is_none() => {
                    actions.push(Action::Load(Route::new(access), place))
                }
                Node::Load(_) => {}
                Node::Op(op, ints, operands) => {
                    let inputs = [0, 1, 2].map(|i| places[operands[i.min(operands.len() - 1)]]);
                    actions.push(Action::Apply(*op, *ints, inputs, place));
                    for &operand in operands.iter().filter(|&&operand| last_use[operand] == Some(number)) {
                        if std::mem::take(&mut borrows[operand]) {
                            free[usize::from(graph.is_int(operand))].push(places[operand]);
                        }
                    }
                }
            }
            late.extend(targets.into_iter().map(|target| Action::Store(place, Route::new(target))));
        }
        map.body.extend(late);
        if count > BLOCK {
            let loaded = nodes
                .iter()
                .filter_map(|node| if let Node::Load(access) = node { Some(access) } else { None });
            let stored = stores.iter().map(|(access, _)| access);
            let unique = stored.filter(|&access| !graph.numbers.contains_key(&Node::Load(access.clone())));
            map.streams = loaded.chain(unique).filter_map(Place::within).collect();
        }
        map
    }

    fn new_register(&mut self, int: bool, repeats: bool) -> Place {
        let offset = self.scratch_bytes;
        self.scratch_bytes += (self.count.min(if repeats { CHUNK } else { BLOCK }) * if int { 8 } else { 4 })
            .next_multiple_of(64);
        Place { buffer: 0, offset, step: 0, repeats }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    pub fn buffers(&self) -> Vec<usize> {
        let in_memory = |places: &[Place]| -> Vec<usize> {
            places.iter().filter(|place| place.step != 0).map(|place| place.buffer).collect()
        };
        let of = |action: &Action| match action {
            Action::Float(..) | Action::Int(..) => vec![],
            Action::Load(route, _) => vec![route.access.buffer],
            Action::Store(place, route) => [in_memory(&[*place]), vec![route.access.buffer]].concat(),
            Action::Apply(_, _, [a, b, c], out) => in_memory(&[*a, *b, *c, *out]),
        };
        self.setup.iter().chain(&self.body).flat_map(of).collect()
    }

    fn shareable_work(&self) -> usize {
        if self.independent { self.count.saturating_mul(self.body.len()) } else { 0 }
    }

    pub fn starts_a_team(&self) -> bool {
        self.shareable_work() >= WAKING_WORK
    }

    pub unsafe fn run(&self, context: &Context) {
        let parts = if self.shareable_work() >= SHARED_WORK { context.team.size() } else { 1 };
        let size = if parts == 1 { self.count } else { self.count.div_ceil(parts).next_multiple_of(BLOCK) };
        context.team.share(parts, &|part, thread| {
            let positions = part * size..self.count.min((part + 1) * size);
            let (memory, scratch) = (context.memory, context.scratch.start(thread));
            context.arch.dispatch(Part { map: self, memory, scratch, positions });
        });
    }
}

struct Part<'a> {
    map: &'a Map,
    memory: Memory<'a>,
    scratch: *mut u8,
    positions: Range<usize>,
}

impl WithSimd for Part<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        // SAFETY: only `Map::run` makes a part. Every set of vector instructions has a fused multiply-add.
        unsafe { if S::IS_SCALAR { self.run::<false>() } else { self.run::<true>() } }
    }
}

impl Part<'_> {
    #[inline(always)]
    fn at(&self, place: &Place, position: usize) -> *mut u8 {
        let start = if place.step == 0 { self.scratch } else { self.memory.start(place.buffer) };
        start.wrapping_add(place.offset + place.step * position)
    }

    #[inline(always)]
    unsafe fn run<const FUSED: bool>(&self) {
        let (mut start, mut setup) = (self.positions.start, &self.map.setup[..]);
        while start < self.positions.end {
            let len = BLOCK.min(self.positions.end - start);
            let mut streams = self.map.streams.iter();
            for actions in [std::mem::take(&mut setup), &self.map.body] {
                for action in actions {
                    if let Some(stream) = streams.next() {
                        let next = self.at(stream, start + BLOCK);
                        (0..BLOCK * 4).step_by(64).for_each(|line| prefetch(next.wrapping_add(line)));
                    }
                    unsafe { self.act::<FUSED>(action, start, len) };
                }
            }
            start += len;
        }
    }

    #[inline(always)]
    unsafe fn act<const FUSED: bool>(&self, action: &Action, start: usize, len: usize) {
        use std::slice::from_raw_parts_mut;
        let len = match action {
            Action::Float(_, to) | Action::Int(_, to) | Action::Load(_, to) if to.repeats => len.min(CHUNK),
            _ => len,
        };
        unsafe {
            match action {
                Action::Apply(op, ints, [a, b, c], out) => {
                    let input =
                        |place: &Place| (self.at(place, start), if place.repeats { 0 } else { CHUNK });
                    let operands = [input(a), input(b), input(c)];
                    apply::<FUSED>(*op, *ints, self.at(out, start), operands, len);
                }
                Action::Float(value, to) => from_raw_parts_mut(self.at(to, start).cast(), len).fill(*value),
                Action::Int(value, to) => from_raw_parts_mut(self.at(to, start).cast(), len).fill(*value),
                Action::Load(route, to) => match route.access.dtype {
                    DType::Float32 => self.transfer::<f32, true>(route, to, start, len),
                    DType::Int64 => self.transfer::<i64, true>(route, to, start, len),
                    DType::Bool => self.transfer::<u8, true>(route, to, start, len),
                },
                Action::Store(from, route) => match route.access.dtype {
                    DType::Float32 => self.transfer::<f32, false>(route, from, start, len),
                    DType::Int64 => self.transfer::<i64, false>(route, from, start, len),
                    DType::Bool => self.transfer::<u8, false>(route, from, start, len),
                },
            }
        }
    }

    /// Copies a block from a view to `place` if `LOADS`, and otherwise the other way.
    #[inline(always)]
    unsafe fn transfer<T: Stored, const LOADS: bool>(
        &self,
        Route { access, offsets }: &Route,
        place: &Place,
        start: usize,
        len: usize,
    ) {
        let (array, block) =
            (self.memory.start::<T>(access.buffer), self.at(place, start).cast::<T::Value>());
        let (_, stride) = access.inner();
        macro_rules! with_stride {
            ($stride:expr) => {
                for run in access.runs(start, len) {
                    let (array, block) = (array.add(run.offset), block.add(run.done));
                    for i in 0..run.len {
                        if LOADS {
                            *block.add(i) = (*array.add(i * $stride)).value();
                        } else {
                            *array.add(i * $stride) = T::stored(*block.add(i));
                        }
                    }
                }
            };
        }
        unsafe {
            if !offsets.is_empty() {
                for (i, &offset) in offsets[start..start + len].iter().enumerate() {
                    if LOADS {
                        *block.add(i) = (*array.add(offset as usize)).value();
                    } else {
                        *array.add(offset as usize) = T::stored(*block.add(i));
                    }
                }
                return;
            }
            match stride {
                0 => with_stride!(0),
                1 => with_stride!(1),
                _ => with_stride!(stride),
            }
        }
    }
}

/// An element in memory, and what operations take it as.
trait Stored: Copy {
    type Value: Copy;
    fn value(self) -> Self::Value;
    fn stored(value: Self::Value) -> Self;
}

macro_rules! stored {
    ($type:ty as $value:ty, |$x:ident| $load:expr, $store:expr) => {
        impl Stored for $type {
            type Value = $value;

            #[inline(always)]
            fn value(self) -> $value {
                let $x = self;
                $load
            }

            #[inline(always)]
            fn stored($x: $value) -> Self {
                $store
            }
        }
    };
}

stored!(f32 as f32, |x| x, x);
stored!(i64 as i64, |x| x, x);
stored!(u8 as f32, |x| if x != 0 { 1. } else { 0. }, u8::from(x != 0.));
