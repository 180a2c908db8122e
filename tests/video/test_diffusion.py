import diffusers
import pytest
import torch

from toolkit import Noise
from toolkit.video import AugmentSettings, DiffusionSettings, OptimizerSettings, augment, lr_factor, measures
from toolkit.video.diffusion import Diffusion, guided_frames, solver_timesteps
from toolkit.video.settings import SolverSettings

SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
KINDS = {"noise": "epsilon", "velocity": "v_prediction"}


def test_check_values():
    shares = Diffusion(DiffusionSettings()).alphas_cumprod
    assert shares[[499, 981, 999]].tolist() == pytest.approx([0.2777, 0.0058, 0.0047], abs=5e-5)
    assert solver_timesteps(SolverSettings(steps=50, spacing="leading")) == list(range(981, 0, -20))
    assert (guided_frames(1, 0.5, 0.2, 3, 3), guided_frames(1, 0.5, 0.2, 3, 4)) == pytest.approx((4.1, 4.9))
    assert guided_frames(1, 0.5, 0.2, 0, 1) == 1
    settings = OptimizerSettings(warmup_steps=10)
    assert [lr_factor(settings, step, 100) for step in (4, 30, 75)] == [0.5, 1, 0.5]


@pytest.mark.parametrize("spacing", ["leading", "trailing"])
def test_every_count_of_steps_is_exact_and_valid(spacing):
    for count in range(1, 1001):
        steps = solver_timesteps(SolverSettings(steps=count, spacing=spacing))
        assert len(set(steps)) == count and steps == sorted(steps, reverse=True) and 0 <= steps[-1] <= steps[0] < 1000


@pytest.mark.parametrize("prediction", KINDS)
def test_noising_matches_diffusers(prediction):
    diffusion, clean, noise = (
        Diffusion(DiffusionSettings(prediction=prediction)),
        torch.randn(500, 2, 1, 2, 2),
        Noise(torch.arange(500)),
    )
    noised, theirs = diffusion.add_noise(clean, noise), diffusers.DDPMScheduler(**SCHEDULE)
    flat = clean.flatten(0, 1), noise.randn("diffusion", 2, 1, 2, 2).flatten(0, 1), noised.timesteps.flatten()
    torch.testing.assert_close(noised.values.flatten(0, 1), theirs.add_noise(*flat), atol=1e-4, rtol=0)
    target = flat[1] if prediction == "noise" else theirs.get_velocity(*flat)
    torch.testing.assert_close(noised.target.flatten(0, 1), target, atol=1e-4, rtol=0)
    torch.testing.assert_close(diffusion.clean_estimate(*noised), clean, atol=1e-4, rtol=0)
    assert (noised.timesteps[:, 0] != noised.timesteps[:, 1]).float().mean() > 0.98
    means = [diffusion.add_noise(clean, noise, uniform).timesteps.float().mean() for uniform in (False, True)]
    assert means == pytest.approx([667, 500], abs=25)


@pytest.mark.parametrize("prediction", KINDS)
@pytest.mark.parametrize("solver", ["ddim", "ddpm", "dpm"])
def test_solvers_match_diffusers(solver, prediction):
    options = SCHEDULE | {"prediction_type": KINDS[prediction], "timestep_spacing": "trailing"}
    theirs = {
        "ddim": lambda: diffusers.DDIMScheduler(clip_sample=False, **options),
        "ddpm": lambda: diffusers.DDPMScheduler(clip_sample=False, **options),
        "dpm": lambda: diffusers.DPMSolverMultistepScheduler(**options),
    }[solver]()
    theirs.set_timesteps(20)

    def predict(values, timestep):
        return 0.9 * values + 0.1 * torch.sin(values + timestep / 300)

    torch.manual_seed(1)
    expected = torch.randn(2, 3, 4, 4)
    for timestep in theirs.timesteps:
        expected = theirs.step(predict(expected, timestep), timestep, expected).prev_sample
    torch.manual_seed(1)
    diffusion = Diffusion(DiffusionSettings(prediction=prediction))
    ours = diffusion.sample(predict, lambda _: torch.randn(2, 3, 4, 4), SolverSettings(solver=solver))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("solver", ["ddim", "ddpm", "dpm"])
@pytest.mark.parametrize("steps", [3, 110, 600, 1000])
def test_the_exact_denoiser_of_a_gaussian_gives_that_gaussian(solver, steps):
    diffusion, calls = Diffusion(DiffusionSettings(prediction="noise")), []

    def predict(values, timestep):
        calls.append(timestep)
        share = diffusion.alphas_cumprod[timestep]
        return (1 - share).sqrt() * (values - 0.3 * share.sqrt()) / (4 * share + 1 - share)

    drawn = diffusion.sample(predict, lambda _: torch.randn(4000, 1, 1, 1), SolverSettings(solver=solver, steps=steps))
    assert len(calls) == steps and drawn.mean() == pytest.approx(0.3, abs=0.12)
    assert steps == 3 or drawn.std() == pytest.approx(2, rel=0.05)


def test_augmentation_treats_a_clips_frames_alike():
    clips, noise = torch.randn(60, 3, 2, 2, 5), Noise(torch.arange(60))
    assert augment(clips, noise, AugmentSettings()).equal(clips)
    assert augment(clips, noise, AugmentSettings(reverse=1)).equal(clips.flip(1))
    shifted = augment(clips, noise, AugmentSettings(shift=1))[..., 1:4]
    matches = torch.stack([(shifted == clips[..., start : start + 3]).flatten(1).all(1) for start in range(3)])
    assert matches.any(0).all() and matches.any(1).all()
    mixed = augment(still := clips[:, :1].expand_as(clips), noise, AugmentSettings(mix=0.5))
    assert mixed.diff(dim=1).abs().max() < 1e-6 and 20 < (mixed == still).flatten(1).all(1).sum() < 40


def test_measures_on_a_clip_that_brightens_evenly():
    real = (torch.arange(7) / 127.5)[None, :, None, None, None].expand(1, 7, 3, 4, 4)
    found = {
        name: measures.compare(clip, real)
        for name, clip in measures.trivial_clips(real, torch.tensor([0, 3, 6])).items()
    }
    assert [float(found["cross_fade"][key]) for key in ("error", "motion", "change")] == pytest.approx(
        [0, 1, 1], abs=1e-5
    )
    assert float(found["mean_frame"]["change"]) == 0 and abs(found["first_frame"]["motion"]) < 1e-4
    assert measures.psnr(found["mean_frame"]["error"]) == pytest.approx(42.11, abs=0.01)  # 255² over a variance of 4
    assert float(found["nearest_key"]["error"]) * 127.5**2 == pytest.approx(4 / 7)
    assert float(measures.compare(real.flip(1), real)["motion"]) == pytest.approx(-1)
