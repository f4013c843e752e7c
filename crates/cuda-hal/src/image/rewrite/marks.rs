//! Has kernels report that they have started, so that a hang or a fault can name them.
//!
//! A kernel gets two more parameters, an address in pinned memory and a *mark*, and its first thread
//! stores the one to the other. That is the whole cost, which docs/performance.md gives.
//!
//! The driver's core dump would name the very instruction, in cubins too. It is not used since, on
//! driver 580, it must be turned on for the whole process before any context exists, slows every
//! kernel by 3%, prints, and makes the query of a faulted stream succeed.

use std::collections::{HashMap, HashSet};

use super::{Edit, Kernel, apply, kernels};
use crate::image::ptx::Tokens;

const PARAMETERS: &str = ".param .u64 $hal_progress, .param .u64 $hal_mark";

/// The new text, and the names of the kernels that now store a mark. Those are the ones that are
/// `wanted`, and that no other code could launch by name.
pub(in crate::image) fn add(text: &[u8], wanted: &HashSet<&[u8]>) -> (Vec<u8>, HashSet<Vec<u8>>) {
    let mut mentions = HashMap::<_, usize>::new();
    Tokens::new(text)
        .filter(|token| wanted.contains(token))
        .for_each(|it| *mentions.entry(it).or_default() += 1);
    let axes_of_all = axes(text);
    let (mut edits, mut names) = (Vec::new(), HashSet::new());
    for Kernel { name, header, body } in
        kernels(text).filter(|it| mentions.get(&text[it.name.clone()]) == Some(&1))
    {
        names.insert(text[name].to_vec());
        let mut tokens = Tokens::new(&text[header.clone()]);
        edits.push(if !tokens.eat(b"(") {
            Edit::insert(header.start, format!("({PARAMETERS})"))
        } else {
            let count = tokens.by_ref().take_while(|&token| token != b")").count();
            Edit::insert(
                header.start + tokens.offset() - 1,
                format!("{}{PARAMETERS}", if count > 0 { ", " } else { "" }),
            )
        });

        let code = &text[body.clone()];
        let has_calls = Tokens::new(code).any(|token| token == b"call");
        let store = store(&if has_calls { axes_of_all.clone() } else { axes(code) });
        // One that is launched early has not really started until its wait is over.
        let (mut tokens, mut places) = (Tokens::new(code), Vec::new());
        while tokens.any(|token| token == b"griddepcontrol") {
            places.extend((tokens.eat(b".wait") && tokens.eat(b";")).then(|| tokens.offset()));
        }
        places.extend(places.is_empty().then_some(0));
        edits.extend(
            places.into_iter().map(|place| Edit::insert(body.start + place, store.clone())),
        );
    }
    (apply(text, edits), names)
}

/// The indices that are zero only in the first thread. Reading one takes time, so y and z count
/// only if the code reads them too. If it does not, launching it along them is pointless.
fn axes(code: &[u8]) -> Vec<String> {
    let mut axes = vec!["%ctaid.x".to_owned()];
    let mut tokens = Tokens::new(code);
    while let Some(register) = tokens.find(|&token| token == b"%tid" || token == b"%ctaid") {
        let axis = tokens.next_if(|token| token == b".y" || token == b".z");
        let axis =
            axis.map(|axis| String::from_utf8_lossy(&[register, axis].concat()).into_owned());
        axes.extend(axis.filter(|axis| !axes.contains(axis)));
    }
    axes
}

/// Both parameters are combined with the indices, which are zero where it matters. Otherwise the
/// assembler loads them only once it knows the predicate, and the whole kernel waits for that.
fn store(axes: &[String]) -> String {
    let combine = |axis| format!("mov.u32 %hal_b, {axis}; or.b32 %hal_a, %hal_a, %hal_b; ");
    format!(
        " {{ .reg .pred %hal_p; .reg .b32 %hal_a, %hal_b; .reg .b64 %hal_to, %hal_it, %hal_0; \
         mov.u32 %hal_a, %tid.x; {}setp.eq.u32 %hal_p, %hal_a, 0; \
         ld.param.u64 %hal_to, [$hal_progress]; ld.param.u64 %hal_it, [$hal_mark]; \
         mov.b64 %hal_0, {{%hal_a, %hal_a}}; \
         or.b64 %hal_to, %hal_to, %hal_0; or.b64 %hal_it, %hal_it, %hal_0; \
         @%hal_p st.volatile.global.u64 [%hal_to], %hal_it; }}",
        axes.iter().map(combine).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_stores_its_mark_first_or_after_its_wait_on_the_same_lines() {
        let text = ".entry bare { ret; }\n.entry empty() { mov.u32 a, %tid.y; }
            .entry early(.param .u32 n // )\n) .maxntid 32 { a; griddepcontrol.wait; b; }
            .entry named() { } .global .u64 table = named; .entry unwanted() { }";
        let wanted = ["bare", "empty", "early", "named"].map(str::as_bytes).into();
        let (marked, names) = add(text.as_bytes(), &wanted);
        assert_eq!(names, [b"bare".to_vec(), b"empty".to_vec(), b"early".to_vec()].into());
        let x = ["%ctaid.x".to_owned()];
        let marked = String::from_utf8(marked)
            .unwrap()
            .replace(PARAMETERS, "MORE")
            .replace(&store(&x), " STORE");
        assert_eq!(
            marked.replace(&store(&[x[0].clone(), "%tid.y".into()]), " STORE_2D"),
            ".entry bare(MORE) { STORE ret; }\n.entry empty(MORE) { STORE_2D mov.u32 a, %tid.y; }
            .entry early(.param .u32 n // )\n, MORE) .maxntid 32 { a; griddepcontrol.wait; STORE b; }
            .entry named() { } .global .u64 table = named; .entry unwanted() { }"
        );
    }
}
