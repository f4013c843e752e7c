//! A module's entry points, and what they take and return.

mod declaration;

use std::fmt;

use hal_core::{Error, error};

use self::declaration::{Declaration, Declared};
use crate::vm::{Export, ShapeFinder, TensorType};
use crate::{ElementKind, ElementType, Value, ValueType, value};

/// An entry point of a [`Module`](crate::Module). It prints as its signature.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/library.vmfb");
/// let module = hal_vm::Module::open(path)?;
/// let x = &module.function("step")?.input_info()[0];
/// assert_eq!(x.name(), Some("x"));
/// assert_eq!(x.element_type(), Some(hal_vm::ElementType::F32));
/// assert_eq!(x.shape(), Some(&[Some(4)][..]));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Function {
    pub(crate) export: Export,
    /// Whether its last two inputs are a fence to wait for and one to signal.
    pub(crate) takes_fences: bool,
    input_info: Vec<ValueInfo>,
    output_info: Vec<ValueInfo>,
}

impl Function {
    pub(crate) fn new(export: &Export, shapes: &mut ShapeFinder<'_>) -> Self {
        let is_async = export.name.ends_with("$async")
            || export.attribute("iree.abi.model") == Some("coarse-fences");
        let takes_fences = is_async && export.inputs.ends_with(&[ValueType::Ref; 2]);
        let inputs = &export.inputs[..export.inputs.len() - if takes_fences { 2 } else { 0 }];

        let found = shapes.find(export);
        let declared = export.attribute("iree.abi.declaration").and_then(Declaration::parse);
        let declared = declared.unwrap_or_default();
        Self {
            input_info: describe(inputs, found.inputs, declared.inputs),
            output_info: describe(&export.outputs, found.outputs, declared.outputs),
            export: export.clone(),
            takes_fences,
        }
    }

    /// The name to call it by.
    pub fn name(&self) -> &str {
        &self.export.name
    }

    /// What a call takes. The two fences of an `$async` function are left out: the call makes them.
    pub fn inputs(&self) -> &[ValueType] {
        &self.export.inputs[..self.input_info.len()]
    }

    /// What a call returns.
    pub fn outputs(&self) -> &[ValueType] {
        &self.export.outputs
    }

    /// The name, element type and shape of each of its [`inputs`](Self::inputs).
    pub fn input_info(&self) -> &[ValueInfo] {
        &self.input_info
    }

    /// The name, element type and shape of each of its [`outputs`](Self::outputs).
    pub fn output_info(&self) -> &[ValueInfo] {
        &self.output_info
    }

    /// Names the first of `inputs` that is not what it takes. The program checks its inputs itself,
    /// but does not say which is wrong.
    pub(crate) fn wrong_input(&self, inputs: &[Value]) -> Option<Error> {
        inputs.iter().zip(&self.input_info).enumerate().find_map(|(index, (input, info))| {
            let wanted = info.tensor.as_ref().filter(|wanted| !accepts(wanted, input))?;
            let name = info.name().map(|name| format!(" ({name:?})")).unwrap_or_default();
            let given = match input {
                Value::Tensor(tensor) => tensor.to_string(),
                other => value::describe(other),
            };
            Some(error!(InvalidArgument, "input {index}{name} must be {wanted}, not {given}"))
        })
    }
}

/// What was found in the code overrides what was declared.
fn describe(
    types: &[ValueType],
    found: Vec<Option<TensorType>>,
    declared: Vec<Declared>,
) -> Vec<ValueInfo> {
    let mut found = found.into_iter();
    let mut declared = declared.into_iter();
    let info = |&value_type| {
        let Declared { name, tensor } = declared.next().unwrap_or_default();
        let tensor = found.next().flatten().or(tensor).filter(|_| value_type == ValueType::Ref);
        ValueInfo { name, value_type, tensor }
    };
    types.iter().map(info).collect()
}

fn accepts(wanted: &TensorType, input: &Value) -> bool {
    let Value::Tensor(tensor) = input else { return false };
    let element = tensor.element_type();
    let fits = |(wanted, &size): (&Option<usize>, _)| wanted.is_none_or(|wanted| wanted == size);
    (element.matches(wanted.element) || element.kind() == ElementKind::Opaque)
        && wanted.shape.len() == tensor.shape().len()
        && wanted.shape.iter().zip(tensor.shape()).all(fits)
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let declaration = self.export.attribute("iree.abi.declaration");
        if let Some((_, types)) = declaration.and_then(|it| it.split_once('(')) {
            return write!(f, "{}({types}", self.name());
        }
        let list = |infos: &[ValueInfo]| {
            infos.iter().map(ValueInfo::to_string).collect::<Vec<_>>().join(", ")
        };
        write!(f, "{}({}) -> ({})", self.name(), list(&self.input_info), list(&self.output_info))
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What a module records about one input or output of a [`Function`]. It prints as `tensor<?x4xf32>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValueInfo {
    name: Option<String>,
    value_type: ValueType,
    tensor: Option<TensorType>,
}

impl ValueInfo {
    /// The name that its source gave it with `iree.abi.name`. The ONNX importer gives none.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The type of its elements, if it is a tensor.
    pub fn element_type(&self) -> Option<ElementType> {
        self.tensor.as_ref().map(|tensor| tensor.element)
    }

    /// If it is a tensor, its size along each axis, or `None` where that varies between calls.
    pub fn shape(&self) -> Option<&[Option<usize>]> {
        self.tensor.as_ref().map(|tensor| &tensor.shape[..])
    }
}

impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.tensor {
            Some(tensor) => write!(f, "tensor<{tensor}>"),
            None => self.value_type.fmt(f),
        }
    }
}
