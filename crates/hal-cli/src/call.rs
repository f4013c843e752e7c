//! One call as `iree-run-module`'s flags describe it: what `run` and `bench` share.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hal_core::{Device, Timepoint};
use hal_vm::{ElementKind, ElementType, Function, Module, Tensor, Value, ValueInfo, ValueType};

use crate::array::compare::Tolerance;
use crate::array::{Array, ArrayType};
use crate::modules::Modules;
use crate::output::{self, Output};
use crate::stored::{self, Stored};
use crate::terminal::{count, note, say};
use crate::{input, program};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(rename_all = "snake_case")]
pub(crate) struct Args {
    /// A module from iree-compile, or - for standard input. The last is called, and may import
    /// from the others.
    #[arg(long, value_name = "FILE")]
    module: Vec<PathBuf>,
    /// The function to call [default: the module's only one]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    #[command(flatten)]
    pub(crate) program: program::Args,
    /// The next argument: "2x2xf32=1 2 3 4", 2x2xf32=1, @file.npy, 2x2xf32=@file.bin, or a number.
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    input: Vec<String>,
    /// Where the next result goes: @file.npy, +file.npy to append, @file.bin, - to print, or
    /// nothing.
    #[arg(long, value_name = "TARGET")]
    output: Vec<Output>,
    /// What the next result should be, written like an input, or (ignored).
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    expected_output: Vec<String>,
    /// Print at most this many elements of each result.
    #[arg(long, value_name = "N", default_value_t = 1024)]
    output_max_element_count: usize,
    #[command(flatten)]
    tolerance: Tolerance,
}

/// A call whose flags and files have been checked. That needs no device.
pub(crate) struct Call<'a> {
    args: &'a Args,
    pub(crate) modules: Modules,
    pub(crate) function: Function,
    inputs: Vec<Option<Array>>,
    expected: Vec<Option<Array>>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(args: &'a Args) -> Result<Self> {
        let modules = Modules::read(&args.module)?;
        let function = match args.function.as_deref() {
            None | Some("") => only_function(&modules.main)?,
            Some(name) => modules.main.function(name)?,
        };
        let parse = |flag, specs, types: &[ValueType]| {
            input::parse(flag, specs, |index| scalar_type(*types.get(index)?))
        };
        let mut inputs = parse("--input", &args.input, function.inputs())?;
        let mut expected = parse("--expected_output", &args.expected_output, function.outputs())?;
        name_raw_types("--input", &mut inputs, function.input_info());
        name_raw_types("--expected_output", &mut expected, function.output_info());

        let wanted = function.inputs().len();
        let given = inputs.len();
        ensure!(given == wanted, "{function} takes {}, but got {given}", count(wanted, "input"));
        let results = function.outputs().len();
        for (flag, given) in
            [("--output", args.output.len()), ("--expected_output", expected.len())]
        {
            ensure!(
                given == 0 || given == results,
                "{function} has {}, but {flag} gave {given}",
                count(results, "result")
            );
        }
        Ok(Self { args, function: function.clone(), modules, inputs, expected })
    }

    /// Moves the inputs to `device`, and frees the host's copies.
    pub(crate) fn upload(&mut self, device: &Device) -> Result<Vec<Value>> {
        let inputs = self.inputs.drain(..).zip(self.function.inputs()).enumerate();
        let values = inputs.map(|(index, (array, &ty))| {
            to_value(device, array, ty).with_context(|| format!("input {index}"))
        });
        values.collect()
    }

    /// Whether the flags say anything about the results.
    pub(crate) fn uses_results(&self) -> bool {
        !self.args.output.is_empty() || self.has_expectations()
    }

    pub(crate) fn has_expectations(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Prints `values` in `iree-run-module`'s layout.
    pub(crate) fn print(&self, name: &str, values: &[Value]) -> Result<()> {
        let limit = self.args.output_max_element_count;
        for (index, value) in values.iter().enumerate() {
            let label = format!("{name}[{index}]");
            match value {
                Value::Null => say!("{label}: (null)")?,
                Value::List(items) => {
                    say!("{label}: vm.list")?;
                    self.print(&label, items)?;
                }
                Value::Tensor(_) => {
                    let array = to_stored(value)?;
                    say!("{label}: hal.buffer_view")?;
                    array.print("", limit)?;
                }
                _ => to_stored(value)?.print(&format!("{label}: "), limit)?,
            }
        }
        Ok(())
    }

    /// Sends each result to its `--output`, and fails unless it matches its `--expected_output`.
    pub(crate) fn deliver(&self, results: &[Value]) -> Result<()> {
        let mut arrays = Vec::new();
        let mut mismatches = Vec::new();
        for (index, result) in results.iter().enumerate() {
            let output = self.args.output.get(index).unwrap_or(&Output::Discard);
            let expected = self.expected.get(index).and_then(Option::as_ref);
            if matches!((output, expected), (Output::Discard, None)) {
                continue;
            }
            let actual = to_stored(result).with_context(|| format!("result[{index}]"))?;
            if let Some(expected) = expected
                && let Some(how) = self.args.tolerance.mismatch(&actual.to_array()?, expected)
            {
                mismatches.push(format!("[FAILED] result[{index}]: {how}"));
            }
            arrays.push((output, actual));
        }
        let arrays: Vec<_> = arrays.iter().map(|(output, array)| (*output, array)).collect();
        output::deliver(&arrays, self.args.output_max_element_count)?;
        ensure!(mismatches.is_empty(), "{}", mismatches.join("\n"));
        Ok(())
    }
}

/// A value equal to `input`, which a call can overwrite without changing `input`.
pub(crate) fn duplicate(input: &Value) -> Result<Value> {
    let Value::Tensor(tensor) = input else { return Ok(input.clone()) };
    let device = tensor.buffer().device();
    let copy = device.allocate_uninit(tensor.buffer().len())?;
    device.queue(0).copy(tensor.buffer(), &copy).send()?.wait()?;
    Ok(Tensor::from_buffer(copy, tensor.element_type(), tensor.shape())?.into())
}

/// NumPy saves bf16 and 8-bit floats as bytes of no type, so they take the one that is wanted.
fn name_raw_types(flag: &str, arrays: &mut [Option<Array>], infos: &[ValueInfo]) {
    for (index, (array, info)) in arrays.iter_mut().zip(infos).enumerate() {
        if let (Some(Array { ty, .. }), Some(wanted)) = (array, info.element_type())
            && ty.element.kind() == ElementKind::Opaque
        {
            match ty.element.bits() {
                bits if bits == wanted.bits() => ty.element = wanted,
                bits => note!("warning: {flag} {index} has elements of {bits} bits, for a {info}"),
            }
        }
    }
}

fn only_function(module: &Module) -> Result<&Function> {
    match program::own_functions(module).collect::<Vec<_>>()[..] {
        [function] => Ok(function),
        ref all => {
            let names: Vec<_> = all.iter().map(|function| function.name()).collect();
            bail!("choose one of the module's functions with --function=NAME: {names:?}")
        }
    }
}

fn scalar_type(ty: ValueType) -> Option<ElementType> {
    match ty {
        ValueType::I32 => Some(ElementType::I32),
        ValueType::I64 => Some(ElementType::I64),
        ValueType::F32 => Some(ElementType::F32),
        ValueType::F64 => Some(ElementType::F64),
        _ => None,
    }
}

fn to_value(device: &Device, array: Option<Array>, ty: ValueType) -> Result<Value> {
    let Some(Array { ty: given, bytes }) = array else { return Ok(Value::Null) };
    let Some(element) = scalar_type(ty) else {
        let buffer = stored::upload(device, bytes)?;
        return Ok(Tensor::from_buffer(buffer, given.element, &given.shape)?.into());
    };
    let is_scalar = given.shape.is_empty() && given.element.matches(element);
    ensure!(is_scalar, "expected one {element}, but got {given}");
    Ok(match ty {
        ValueType::I32 => i32::from_le_bytes(bytes[..].try_into()?).into(),
        ValueType::I64 => i64::from_le_bytes(bytes[..].try_into()?).into(),
        ValueType::F32 => f32::from_le_bytes(bytes[..].try_into()?).into(),
        _ => f64::from_le_bytes(bytes[..].try_into()?).into(),
    })
}

fn to_stored(value: &Value) -> Result<Stored> {
    let ty = |shape: &[usize], element| ArrayType { shape: shape.to_vec(), element };
    let array =
        |shape: &[usize], element, bytes| Stored::Host(Array { ty: ty(shape, element), bytes });
    Ok(match value {
        Value::I32(value) => array(&[], ElementType::I32, value.to_le_bytes().into()),
        Value::I64(value) => array(&[], ElementType::I64, value.to_le_bytes().into()),
        Value::F32(value) => array(&[], ElementType::F32, value.to_le_bytes().into()),
        Value::F64(value) => array(&[], ElementType::F64, value.to_le_bytes().into()),
        Value::Tensor(tensor) => {
            Timepoint::all(tensor.ready()).wait()?;
            let elements =
                tensor.buffer().slice(..tensor.element_type().byte_len(tensor.shape())?)?;
            Stored::Device(ty(tensor.shape(), tensor.element_type()), elements)
        }
        Value::Bytes(bytes) => array(&[bytes.len()], ElementType::I8, bytes.clone()),
        _ => bail!("it is neither a tensor nor a number"),
    })
}
