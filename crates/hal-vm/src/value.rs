//! What calls take and return, and their forms inside the VM.

use std::any::Any;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hal_core::{Result, Timepoint, Wait, error};

use crate::host::{Memory, Points, Schedule, View};
use crate::vm::{Bytes, Item, List, Ref, Slot, Word, downcast};
use crate::{ElementType, Tensor, ValueType};

/// An input or output of a function.
///
/// A number is accepted for an input of another numeric type if it converts exactly.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// An integer of up to 32 bits.
    I32(i32),
    /// A 64-bit integer or an index.
    I64(i64),
    /// A 32-bit float.
    F32(f32),
    /// A 64-bit float.
    F64(f64),
    /// An array on the device. A raw buffer is passed as any tensor, and returned as one of bytes.
    Tensor(Tensor),
    /// Bytes on the host.
    Bytes(Vec<u8>),
    /// A list, which is copied in and out. Lists nest up to 64 deep.
    List(Vec<Value>),
    /// A null reference.
    Null,
}

macro_rules! conversions {
    ($($variant:ident($ty:ty)),*) => {$(
        impl From<$ty> for Value {
            fn from(value: $ty) -> Self {
                Self::$variant(value)
            }
        }
    )*};
}

conversions!(I32(i32), I64(i64), F32(f32), F64(f64), Tensor(Tensor));

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

/// The results of a [call](crate::Model::call), whose tensors may still be being computed.
///
/// It is a slice of [`Value`]s. Awaiting it gives it back when the call has finished.
///
/// ```
/// # use hal_vm::{Module, Tensor};
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.vmfb");
/// # let mut model = unsafe { Module::open(path)?.load(&device)? };
/// let x = Tensor::from_slice(&device, &[1, 2], &[3, 4])?;
/// let outputs = model.call("square", &[x.into()])?;
/// outputs.wait_timeout(std::time::Duration::from_secs(60))?;
/// assert_eq!(outputs.tensor(0)?.to_vec::<i32>()?, [9, 16]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Outputs {
    values: Vec<Value>,
    ready: Points,
}

impl Outputs {
    pub(crate) fn new(
        slots: impl Iterator<Item = Slot>,
        types: &[ValueType],
        ready: Points,
    ) -> Result<Self> {
        let values = slots.zip(types).map(|(slot, &ty)| from_slot(slot, ty, &ready));
        Ok(Self { values: values.collect::<Result<_>>()?, ready })
    }

    /// Blocks until the call has finished on the device.
    ///
    /// # Errors
    ///
    /// What the call's work failed with, or the work that made its inputs.
    pub fn wait(&self) -> Result<()> {
        Timepoint::all(&self.ready).wait()
    }

    /// Like [`wait`](Self::wait), for at most `timeout`.
    ///
    /// # Errors
    ///
    /// Also `DeadlineExceeded`. The work goes on, and can be waited for again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        Timepoint::all(&self.ready).wait_timeout(timeout)
    }

    /// Output `index`, which must be a tensor.
    ///
    /// # Errors
    ///
    /// `OutOfRange` if there is none, and `InvalidArgument` if it is something else.
    pub fn tensor(&self, index: usize) -> Result<&Tensor> {
        match self.get(index) {
            Some(Value::Tensor(tensor)) => Ok(tensor),
            Some(other) => Err(error!(InvalidArgument, "output {index} is {}", describe(other))),
            None => Err(error!(OutOfRange, "there is no output {index} among {}", self.len())),
        }
    }
}

impl Deref for Outputs {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.values
    }
}

impl IntoIterator for Outputs {
    type Item = Value;
    type IntoIter = std::vec::IntoIter<Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.values.into_iter()
    }
}

impl IntoFuture for Outputs {
    type Output = Result<Outputs>;
    type IntoFuture = OutputsFuture;

    fn into_future(self) -> OutputsFuture {
        OutputsFuture { wait: Timepoint::all(&self.ready), values: self.values }
    }
}

/// The future of awaiting [`Outputs`]. It runs on any executor.
#[derive(Debug)]
#[must_use = "the call runs regardless, but its outputs are lost unless this is awaited"]
pub struct OutputsFuture {
    wait: Wait<()>,
    values: Vec<Value>,
}

impl Future for OutputsFuture {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Outputs>> {
        let finished = Pin::new(&mut self.wait).poll(context);
        finished
            .map_ok(|()| Outputs { values: std::mem::take(&mut self.values), ready: Points::new() })
    }
}

/// Converts an input, and orders the call after whatever still computes it.
pub(crate) fn to_slot(value: &Value, ty: ValueType, schedule: &mut Schedule) -> Result<Slot> {
    let item = to_item(value, schedule, 0)?;
    let (integer, float) = match item {
        Item::Ref(reference) if ty == ValueType::Ref => return Ok(Slot::Ref(reference)),
        Item::Ref(_) => (None, None),
        Item::I32(value) => (Some(value.into()), Some(value.into())),
        Item::I64(value) => {
            (Some(value), Some(value as f64).filter(|&it| it as i128 == value.into()))
        }
        Item::F32(value) => (None, Some(value.into())),
        Item::F64(value) => (None, Some(value)),
    };
    let is_f32 = |&value: &f64| f64::from(value as f32) == value || value.is_nan();
    let slot = match ty {
        ValueType::I32 => integer.and_then(|value| i32::try_from(value).ok()).map(Slot::scalar),
        ValueType::I64 => integer.map(Slot::scalar),
        ValueType::F32 => float.filter(is_f32).map(|value| Slot::scalar(value as f32)),
        ValueType::F64 => float.map(Slot::scalar),
        ValueType::Ref => None,
    };
    slot.ok_or_else(|| match ty {
        ValueType::Ref => error!(InvalidArgument, "expected a tensor, not {}", describe(value)),
        _ => error!(InvalidArgument, "expected an {ty}, not {}", describe(value)),
    })
}

fn to_item(value: &Value, schedule: &mut Schedule, depth: usize) -> Result<Item> {
    Ok(match value {
        Value::I32(value) => Item::I32(*value),
        Value::I64(value) => Item::I64(*value),
        Value::F32(value) => Item::F32(*value),
        Value::F64(value) => Item::F64(*value),
        Value::Tensor(tensor) => {
            schedule.queue_on(tensor.buffer().device())?;
            schedule.follow(&tensor.ready);
            Item::Ref(Some(tensor.view.clone()))
        }
        Value::Bytes(bytes) => Item::Ref(Some(Arc::new(Bytes::mutable(bytes.clone())))),
        Value::List(values) => {
            List::check_nesting(depth)?;
            let items = values.iter().map(|value| to_item(value, schedule, depth + 1));
            Item::Ref(Some(Arc::new(List::new(items.collect::<Result<_>>()?))))
        }
        Value::Null => Item::Ref(None),
    })
}

/// Converts a value of the program's, whose tensors are computed when `ready` is reached.
pub(crate) fn from_slot(slot: Slot, ty: ValueType, ready: &Points) -> Result<Value> {
    Ok(match (slot, ty) {
        (Slot::Ref(reference), _) => from_ref(reference, ready, 0)?,
        (Slot::Bits(bits), ValueType::I32) => Value::I32(Word::from_word(bits)),
        (Slot::Bits(bits), ValueType::F32) => Value::F32(Word::from_word(bits)),
        (Slot::Bits(bits), ValueType::F64) => Value::F64(Word::from_word(bits)),
        (Slot::Bits(bits), _) => Value::I64(Word::from_word(bits)),
    })
}

fn from_ref(reference: Ref, ready: &Points, depth: usize) -> Result<Value> {
    let Some(object) = reference else { return Ok(Value::Null) };
    if let Some(bytes) = downcast::<Bytes>(&object) {
        return Ok(Value::Bytes(bytes.contents().into_owned()));
    }
    if let Some(list) = downcast::<List>(&object) {
        List::check_nesting(depth)?;
        let items = list.items().clone();
        let values = items.into_iter().map(|item| match item {
            Item::I32(value) => Ok(value.into()),
            Item::I64(value) => Ok(value.into()),
            Item::F32(value) => Ok(value.into()),
            Item::F64(value) => Ok(value.into()),
            Item::Ref(reference) => from_ref(reference, ready, depth + 1),
        });
        return values.collect::<Result<_>>().map(Value::List);
    }
    let type_name = object.type_name();
    let any: Arc<dyn Any + Send + Sync> = object;
    let view = any.downcast::<View>().or_else(|any| {
        let memory = any.downcast::<Memory>().map_err(|_| {
            error!(Unsupported, "it returns a {type_name}, which has no form as a value")
        })?;
        let shape = [memory.buffer.len()][..].into();
        Ok::<_, hal_core::Error>(Arc::new(View { memory, element: ElementType::U8, shape }))
    })?;
    Ok(Value::Tensor(Tensor { view, ready: ready.clone() }))
}

pub(crate) fn describe(value: &Value) -> String {
    match value {
        Value::I32(value) => format!("the i32 {value}"),
        Value::I64(value) => format!("the i64 {value}"),
        Value::F32(value) => format!("the f32 {value}"),
        Value::F64(value) => format!("the f64 {value}"),
        Value::Tensor(tensor) => format!("a {tensor} tensor"),
        Value::Bytes(_) => "bytes".into(),
        Value::List(_) => "a list".into(),
        Value::Null => "null".into(),
    }
}
