//! Every page with Rust in it is compiled by `src/lib.rs`, or by hal-candle if it needs candle.

use std::fs;
use std::path::Path;

#[test]
fn no_sample_is_left_out() -> std::io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut pages = vec!["README.md".to_owned()];
    for (folder, suffix) in [("docs", ""), ("crates", "/README.md")] {
        for entry in fs::read_dir(root.join(folder))? {
            pages.push(format!("{folder}/{}{suffix}", entry?.file_name().display()));
        }
    }
    for page in pages.iter().filter(|page| page.ends_with(".md") && root.join(page).exists()) {
        let text = fs::read_to_string(root.join(page))?;
        let is_listed = include_str!("../src/lib.rs").contains(&format!("{page:?}"))
            || include_str!("../../hal-candle/src/lib.rs").contains(&format!("../{page}\""));
        assert_eq!(is_listed, text.contains("```rust"), "{page}");
        assert!(!text.contains("```rust,ignore"), "{page}");
    }
    Ok(())
}

/// Excerpts are fenced as `rs`, since they are no whole programs.
#[test]
fn the_guides_excerpts_are_the_examples_code() {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let engine = include_str!("../examples/generate/engine.rs");
    let code = squeeze(
        &[
            engine,
            include_str!("../examples/generate/server.rs"),
            include_str!("../examples/generate/kernels.rs"),
        ]
        .concat(),
    );
    let page = include_str!("../../../docs/serving.md");
    assert!(page.contains("```rs\n"));
    for rest in page.split("```rs\n").skip(1) {
        let excerpt = rest.split("```").next().unwrap_or_default();
        assert!(code.contains(&squeeze(excerpt)), "{excerpt}");
    }
}
