//! Tells from a kernel's name whether a weight that it reads has the wrong element type.
//!
//! A module does not record its weights' types. But IREE names each kernel after the costliest
//! operation in it, with that operation's loop sizes and operand types:
//! `main_dispatch_3_matmul_128x384x64_f16xf16xf32`. The name leaves out whatever was fused with that
//! operation, such as a bias or a lookup table, which may rightly have any type. So a weight counts
//! as wrong only if its size shows that it is an operand of the named operation.

use hal_weights::{DataType, Tensor};

use crate::{ElementKind, ElementType};

/// A batched 3D convolution has 9.
const MAX_LOOPS: usize = 12;

/// The operation that a kernel is named after.
#[derive(Debug)]
pub(super) struct Operation {
    kind: Kind,
    /// `None` where the size is dynamic.
    loops: Vec<Option<u64>>,
    /// The inputs' types and then the result's, or only one if they are all the same.
    types: Vec<ElementType>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Elementwise,
    /// A matrix product or a convolution. It sums over its last loop.
    Product,
}

/// A buffer that a dispatch is given.
pub(super) struct Binding {
    pub(super) len: u64,
    /// The weights in it. There are several if the compiler packed them.
    pub(super) weights: Vec<Tensor>,
}

impl Operation {
    pub(super) fn parse(kernel: &str) -> Option<Self> {
        let (rest, types) = kernel.rsplit_once('_')?;
        let (rest, loops) = rest.rsplit_once('_')?;
        // Data tiling repacks a tensor with a kernel like `_encoding_0_encode_8x4xf16_to_8x4xf16`.
        if loops == "to" && rest.contains("_encode_") {
            let (loops, element) = rest.rsplit_once('_')?.1.rsplit_once('x')?;
            return Self::new(Kind::Elementwise, loops, element);
        }
        let (_number, operation) = rest.rsplit_once("_dispatch_")?.1.split_once('_')?;
        let is_product = |word| ["matmul", "matvec", "vecmat", "contract", "conv"].contains(&word);
        let kind = match operation {
            "elementwise" | "elementwise_transpose" | "transpose" => Kind::Elementwise,
            _ if operation.split('_').any(is_product) => Kind::Product,
            _ => return None,
        };
        Self::new(kind, loops, types)
    }

    fn new(kind: Kind, loops: &str, types: &str) -> Option<Self> {
        let size = |text: &str| if text == "D" { Some(None) } else { text.parse().ok().map(Some) };
        let loops: Vec<_> = loops.split('x').map(size).collect::<Option<_>>()?;
        let types = types.split('x').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        (loops.len() <= MAX_LOOPS).then_some(Self { kind, loops, types })
    }

    /// A weight among `bindings` that has the wrong type, and the type that it should have.
    pub(super) fn find_mismatch<'a>(
        &self,
        bindings: &'a [Binding],
    ) -> Option<(&'a Tensor, ElementType)> {
        bindings.iter().enumerate().find_map(|(index, Binding { weights, .. })| {
            // The kernel may read any one weight of a pack, so all of them must be wrong.
            let is_last = index + 1 == bindings.len();
            let mut wanted = weights.iter().map(|it| self.wanted_type(it, is_last, bindings));
            let first = wanted.next()??;
            wanted.all(|it| it.is_some()).then_some((&weights[0], first))
        })
    }

    /// The type that `weight` is read as, if that is known and is not the one that it has.
    fn wanted_type(
        &self,
        weight: &Tensor,
        is_last: bool,
        bindings: &[Binding],
    ) -> Option<ElementType> {
        let given = element_type(weight)?;
        let inputs = &self.types[..(self.types.len() - 1).max(1)];
        // In a plain conversion, the first of two bindings cannot have the result's type.
        let may_be_result = is_last || bindings.len() > 2 || matches!(self.kind, Kind::Product);
        let named = if may_be_result { &self.types } else { inputs };
        // Integers may be packed or unpacked, so one integer type stands for all.
        if named.iter().any(|&it| it == given || is_integer(it) && is_integer(given)) {
            return None;
        }
        // A weight of another width has the wrong size, which is checked as it is loaded.
        let wanted = *inputs.iter().find(|it| it.bits() == given.bits())?;
        if holds_bits_of(given, wanted) || holds_bits_of(wanted, given) {
            return None;
        }
        let shape = weight.shape()?;
        let is_operand = match self.kind {
            Kind::Elementwise => self.is_elementwise_operand(shape),
            Kind::Product => self.is_product_operand(shape, given, wanted, bindings),
        };
        is_operand.then_some(wanted)
    }

    fn is_elementwise_operand(&self, shape: &[usize]) -> bool {
        let (count, domain) = (element_count(shape), product(&self.loops));
        // An integer may be an index into a table of any type.
        if self.types.iter().copied().any(is_integer) {
            return self.types.len() == 1 && count == domain;
        }
        let is_vector = shape.contains(&(count as usize)) && self.loops.contains(&Some(count));
        // A smaller matrix may be the input of a reduction that was fused in.
        let fills_domain = count == domain || count > domain && !self.loops.contains(&None);
        is_vector || fills_domain
    }

    fn is_product_operand(
        &self,
        shape: &[usize],
        given: ElementType,
        wanted: ElementType,
        bindings: &[Binding],
    ) -> bool {
        let Some((&Some(sum_len), outer)) = self.loops.split_last() else { return false };
        let count = element_count(shape);
        let types = || bindings.iter().flat_map(|it| &it.weights).map(element_type);
        // Beside quantized weights, a float may be their scales.
        let may_be_scales = !is_integer(given) && types().any(|it| it.is_none_or(is_integer));
        let has_operand_size = count > sum_len
            && count.is_multiple_of(sum_len)
            && is_product_of_some(count / sum_len, outer);
        if may_be_scales || !has_operand_size {
            return false;
        }
        let other = self.types.iter().take(2).map(|it| it.bits()).max().unwrap_or(0);
        let may_be_widened = other > wanted.bits();
        let may_be_added_to_result = is_product_of_some(count, outer);
        if !may_be_widened && !may_be_added_to_result {
            return true;
        }
        // It is still an operand if the kernel has only one other input, which is the other operand.
        let other_count = (product(&self.loops) / count).saturating_mul(sum_len);
        let unweighted = bindings.iter().filter(|it| it.weights.is_empty()).map(|it| it.len);
        let is_other = |len| len == other_count.saturating_mul(other as u64) / 8;
        matches!(unweighted.collect::<Vec<_>>()[..], [input, _result] if is_other(input))
            && types().all(|it| it != Some(wanted))
    }
}

/// The type that a kernel's name would give `weight`.
fn element_type(weight: &Tensor) -> Option<ElementType> {
    let name = match weight.data_type()? {
        DataType::I8 | DataType::U8 => "i8",
        DataType::I16 | DataType::U16 => "i16",
        DataType::I32 | DataType::U32 => "i32",
        DataType::I64 | DataType::U64 => "i64",
        DataType::F8_E4M3 => "f8E4M3FN",
        DataType::F8_E4M3FNUZ => "f8E4M3FNUZ",
        DataType::F8_E5M2 => "f8E5M2",
        DataType::F8_E5M2FNUZ => "f8E5M2FNUZ",
        DataType::F16 => "f16",
        DataType::BF16 => "bf16",
        DataType::F32 => "f32",
        DataType::F64 => "f64",
        _ => return None,
    };
    name.parse().ok()
}

fn is_integer(element: ElementType) -> bool {
    element.kind() != ElementKind::Float
}

/// NumPy has no bf16 or 8-bit floats, so their bits are often passed around as integers.
fn holds_bits_of(integer: ElementType, float: ElementType) -> bool {
    is_integer(integer) && (float == ElementType::BF16 || float.bits() == 8)
}

fn element_count(shape: &[usize]) -> u64 {
    shape.iter().fold(1, |count, &len| count.saturating_mul(len as u64))
}

/// The product of the sizes that are static.
fn product(loops: &[Option<u64>]) -> u64 {
    loops.iter().flatten().fold(1, |product, &len| product.saturating_mul(len))
}

/// Whether some of the static sizes in `loops` multiply to `count`.
fn is_product_of_some(count: u64, loops: &[Option<u64>]) -> bool {
    let Some((first, rest)) = loops.split_first() else { return count == 1 };
    let quotient = first.filter(|&len| len > 1 && count.is_multiple_of(len)).map(|len| count / len);
    is_product_of_some(count, rest) || quotient.is_some_and(|it| is_product_of_some(it, rest))
}
