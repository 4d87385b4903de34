//! Fourier transforms, built on `rustfft` and `realfft`. The signals of a batch are divided among threads.

mod plans;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use plans::Plan;
use realfft::{ComplexToReal, RealToComplex};
use rustfft::{Fft, FftNum, num_complex::Complex};

use super::{
    Cpu,
    simd::vectorize_plainly,
    threads::{FirstError, Tiling},
};
use crate::{
    base::{DType, Element, Result},
    expr::op::{Fourier, Transform},
    table::{Call, Output},
};

/// Short signals are grouped into tasks of about this many points.
const TASK_POINTS: usize = 1 << 11;
/// The number of neighbouring columns that are gathered at once, for a transform along a strided axis.
const COLUMNS: usize = 8;

trait Number: FftNum + Element + Pod {}
impl<T: FftNum + Element + Pod> Number for T {}

pub fn run(cpu: &Cpu, operation: &Fourier, call: Call) -> Result<()> {
    match call.inputs()[0].dtype() {
        DType::F32 => run_as::<f32>(cpu, operation, call),
        _ => run_as::<f64>(cpu, operation, call),
    }
}

fn run_as<T: Number>(cpu: &Cpu, operation: &Fourier, call: Call) -> Result<()> {
    let (&Fourier { transform, axis, len, scale }, ([x], y)) = (operation, call.operands());
    let inner = x.shape()[axis + 1..].iter().product::<usize>() / 2;
    let (x, y) =
        (x.as_slice::<T>().unwrap_or_default(), y.into_mut_slice::<T>().unwrap_or_default());
    if y.is_empty() {
        return Ok(());
    }
    let (plan, scale) =
        (Plan::<T>::find(transform, len), T::from_f64(scale).expect("`T` is a float type"));
    let (job, cost) =
        (FourierJob { cpu, operation, scale, failure: FirstError::default() }, 8 * x.len());
    if let (Plan::Complex(fft), 2..) = (&*plan, inner) {
        let shape = [x.len() / (2 * len * inner), len, 2 * inner];
        cpu.for_each_block(
            &mut Output::over(y, &shape)?,
            &Tiling::new(&shape, [len, 2 * COLUMNS]),
            cost,
            &|blocks| {
                job.with_scratch(
                    [len * COLUMNS, fft.get_inplace_scratch_len()],
                    |signals, scratch| {
                        for (block, mut y) in blocks {
                            let x = cast_slice::<T, Complex<T>>(x)
                                [block.plane * len * inner + block.corner[1] / 2..]
                                .chunks(inner);
                            let signals = &mut signals[..len * block.size[1] / 2];
                            for (at, x) in x.take(len).enumerate() {
                                signals
                                    .chunks_exact_mut(len)
                                    .zip(x)
                                    .for_each(|(signal, &x)| signal[at] = x);
                            }
                            fft.process_with_scratch(signals, scratch);
                            for at in 0..len {
                                let y = cast_slice_mut::<T, Complex<T>>(y.row(at));
                                signals
                                    .chunks_exact(len)
                                    .zip(y)
                                    .for_each(|(signal, y)| *y = signal[at] * scale);
                            }
                        }
                    },
                );
            },
        );
    } else {
        let [from, to] = [Transform::RealForward, Transform::RealInverse]
            .map(|real| if transform == real { len } else { 2 * operation.bins() });
        let rows = TASK_POINTS.div_ceil(len);
        cpu.for_each_item(x.chunks(rows * from).zip(y.chunks_mut(rows * to)), cost, |_, (x, y)| {
            job.rows(&plan, x, y)
        });
    }
    job.failure.finish().map_err(|(_, error)| error)
}

struct FourierJob<'a, T> {
    cpu: &'a Cpu,
    operation: &'a Fourier,
    scale: T,
    failure: FirstError,
}

impl<T: Number> FourierJob<'_, T> {
    fn with_scratch(
        &self,
        [first, second]: [usize; 2],
        work: impl FnOnce(&mut [Complex<T>], &mut [Complex<T>]),
    ) {
        let first_part = first.next_multiple_of(8);
        match self.cpu.buffer::<Complex<T>>(first_part + second) {
            Ok(mut buffer) => {
                let (early, late) =
                    buffer.as_mut_slice(first_part + second).split_at_mut(first_part);
                work(&mut early[..first], late);
            }
            Err(error) => self.failure.note(0, Err(error)),
        }
    }

    fn rows(&self, plan: &Plan<T>, x: &[T], y: &mut [T]) {
        let (len, bins, scale) = (self.operation.len, self.operation.bins(), self.scale);
        match plan {
            Plan::Complex(fft) => {
                self.with_scratch([0, fft.get_immutable_scratch_len()], |_, scratch| {
                    fft.process_immutable_with_scratch(cast_slice(x), cast_slice_mut(y), scratch);
                })
            }
            Plan::Halved(fft, twiddles) => return self.halved(&**fft, twiddles, x, y),
            // The two odd-length transforms overwrite their input, so they get a copy of each row.
            Plan::FromOdd(fft) => {
                self.with_scratch([bins, fft.get_scratch_len()], |row, scratch| {
                    let row = &mut cast_slice_mut(row)[..len];
                    for (x, y) in x.chunks(len).zip(cast_slice_mut(y).chunks_mut(bins)) {
                        row.copy_from_slice(x);
                        fft.process_with_scratch(row, y, scratch)
                            .expect("the lengths match the plan");
                    }
                })
            }
            Plan::ToOdd(fft) => self.with_scratch([bins, fft.get_scratch_len()], |row, scratch| {
                for (x, y) in cast_slice(x).chunks(bins).zip(y.chunks_mut(len)) {
                    row.copy_from_slice(x);
                    row[0].im = T::zero();
                    fft.process_with_scratch(row, y, scratch)
                        .expect("the lengths match the plan, and the DC bin is real");
                }
            }),
        }
        if self.operation.scale != 1.0 {
            vectorize_plainly!(self.cpu.isa, y.iter_mut().for_each(|it| *it = *it * scale));
        }
    }

    fn halved(&self, fft: &dyn Fft<T>, twiddles: &[Complex<T>], x: &[T], y: &mut [T]) {
        let (x, y, half, scale) = (
            cast_slice::<T, Complex<T>>(x),
            cast_slice_mut::<T, Complex<T>>(y),
            twiddles.len(),
            self.scale,
        );
        let scratch = fft.get_immutable_scratch_len().max(fft.get_outofplace_scratch_len());
        let points = x.len().min(y.len());
        self.with_scratch([points + 1, scratch], |spectra, scratch| {
            // `untangle` also processes the DC bin, so that its loop has whole vectors. That bin is then overwritten.
            if self.operation.transform == Transform::RealForward {
                fft.process_immutable_with_scratch(x, &mut spectra[..points], scratch);
                spectra[points] = spectra[0];
                for (z, y) in spectra.windows(half + 1).step_by(half).zip(y.chunks_mut(half + 1)) {
                    self.untangle(z, twiddles, scale, y);
                    [y[0], y[half]] =
                        [z[0].re + z[0].im, z[0].re - z[0].im].map(|it| (it * scale).into());
                }
            } else {
                for (x, z) in x.chunks(half + 1).zip(spectra.chunks_mut(half)) {
                    self.untangle(x, twiddles, scale + scale, z);
                    z[0] = Complex::new(x[0].re + x[half].re, x[0].re - x[half].re) * scale;
                }
                fft.process_outofplace_with_scratch(&mut spectra[..points], y, scratch);
            }
        });
    }

    /// Converts between the spectra of a real signal and of the half-length complex signal, by combining each frequency
    /// bin with the conjugate of its mirror bin.
    fn untangle(
        &self,
        from: &[Complex<T>],
        twiddles: &[Complex<T>],
        scale: T,
        to: &mut [Complex<T>],
    ) {
        vectorize_plainly!(self.cpu.isa, {
            for ((to, twiddle), (own, mirror)) in
                to.iter_mut().zip(twiddles).zip(from.iter().zip(from.iter().rev()))
            {
                *to = (mirror.conj() + twiddle * (own - mirror.conj())) * scale;
            }
        })
    }
}
