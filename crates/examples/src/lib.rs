//! Makes doctests of the samples in the manual. `tests/samples.rs` checks that no page is missing.

#![cfg(doctest)]

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(#[doc = include_str!(concat!("../../../", $path))] mod $name {})*
    };
}

pages! {
    readme: "README.md",
    collectives: "docs/collectives.md",
    commands: "docs/commands.md",
    guide: "docs/guide.md",
    kernels: "docs/kernels.md",
    memory: "docs/memory.md",
    models: "docs/models.md",
    tracing: "docs/tracing.md",
    weights: "docs/weights.md",
    hal_cts: "crates/hal-cts/README.md",
    hal_trace: "crates/hal-trace/README.md",
    hal_vm: "crates/hal-vm/README.md",
    hal_weights: "crates/hal-weights/README.md",
}
