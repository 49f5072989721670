//! The groups of layers that the accelerator may run as one step.

use std::sync::LazyLock;

use fewmul_compiler::Template;
use fewmul_ir::{
    Op,
    ops::{Arithmetic, Integer},
};

use crate::compiler::layer::{integer_conv, is_table};

fn is_conv(op: &Op) -> bool {
    integer_conv(op).is_some()
}

fn is_grouped(op: &Op) -> bool {
    integer_conv(op).is_some_and(|layer| layer.groups > 1)
}

/// Whether POOL runs it.
fn is_pool(op: &Op) -> bool {
    matches!(
        op,
        Op::Pool(_) | Op::Resize(_) | Op::Integer(Integer { arithmetic: Arithmetic::Mean(_), .. })
    )
}

fn is_add(op: &Op) -> bool {
    matches!(op, Op::Integer(Integer { arithmetic: Arithmetic::Sum(_), .. }))
}

fn is_product(op: &Op) -> bool {
    matches!(op, Op::Integer(Integer { arithmetic: Arithmetic::Product(_), .. }))
}

pub static TEMPLATES: LazyLock<Vec<Template>> = LazyLock::new(|| {
    let conv = |name| Template::new(name, is_conv);
    let horizontal = |count| (1..count).fold(conv("siblings"), |all, _| all.beside(is_conv));
    let mut all = vec![
        conv("conv and pool").maybe(is_add).then(is_pool),
        conv("conv and add").then(is_add).maybe(is_table),
        conv("conv and conv").then(is_conv).maybe(is_conv).maybe(is_add).maybe(is_pool),
        Template::new("pool and conv", is_pool).then(is_conv).maybe(is_conv),
        Template::new("pool and add", is_pool).then(is_add),
        Template::new("product and conv", is_product).then(is_conv).maybe(is_add),
    ];
    // These blocks are so quick that the array would wait noticeably for a map's trip through DDR between them.
    let block = |start: Template| start.then(is_grouped).then(is_conv).maybe(is_add);
    let blocks = |count| {
        (1..count).fold(block(conv("inverted residuals")), |all, _| block(all.then(is_conv)))
    };
    all.extend((2..=4).map(blocks));
    all.extend((2..=4).map(horizontal));
    all.extend((1..=3).map(|count| horizontal(count).beside(is_pool).then(is_conv)));
    all
});
