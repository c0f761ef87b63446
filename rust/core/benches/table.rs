//! The engine alone, on a million state rows: what is left of a Python call when Python is taken away.

use std::borrow::Cow;

use criterion::{Criterion, criterion_group, criterion_main};
use rlrs_core::row::{Container, DType, Flat, Kind};
use rlrs_core::{Order, Origin, Recipe, Reduction, Request, Table, WriteOptions, Writer};

fn state_rows(count: usize) -> Flat<'static> {
    let mut rows = Flat::new(1);
    rows.open(Container::Tuple, &[]).unwrap();
    let floats = [17, 17, 6, 1].map(|width| (DType::F32, width));
    for (dtype, width) in floats.into_iter().chain([(DType::Bool, 1); 2]) {
        rows.leaf(Kind::Tensor, dtype, &[count, width], Cow::Owned(vec![1; count * width * dtype.size()]))
            .unwrap();
    }
    rows.close();
    rows
}

fn table(criterion: &mut Criterion) {
    let writer = Writer::new(Table::in_memory(1_000_000).unwrap(), WriteOptions::default());
    let (table, batch) = (writer.table(), [state_rows(64)]);
    writer.write(&[state_rows(1_000_000)], None, Origin::default()).unwrap();
    let mut seed = 0;
    let mut sample = |order| {
        seed += 1;
        let request = Request { size: 256, seed, beta: 0.5, ..Request::default() };
        table.sample(&Recipe { order, ..Recipe::default() }, request).unwrap().unwrap()
    };
    criterion.bench_function("extend 64", |b| b.iter(|| writer.write(&batch, None, Origin::default())));
    criterion.bench_function("sample 256", |b| b.iter(|| sample(Order::Uniform)));
    let epoch = Order::Epoch { lane: 0.into(), shuffle: true, drop_last: false };
    criterion.bench_function("sample 256 without replacement", |b| b.iter(|| sample(epoch)));
    table.prioritize(0.7, 1e-8).unwrap();
    criterion.bench_function("sample 256 by priority and update", |b| {
        b.iter(|| {
            let index = sample(Order::Prioritized).index;
            let slots: Vec<_> =
                index.bytes().as_chunks().0.iter().map(|&slot| i64::from_le_bytes(slot)).collect();
            let values = slots.iter().zip(1..).map(|(slot, at)| ((slot + at) % 97 + 1) as f64).collect();
            table.update_priorities(&slots, None, values, Reduction::Max)
        })
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().measurement_time(std::time::Duration::from_secs(1)).warm_up_time(std::time::Duration::from_millis(300));
    targets = table
}
criterion_main!(benches);
