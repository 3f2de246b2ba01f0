import numpy as np
import pytest
import scipy.ndimage
import zarr

from examples.volume import main, spots


def test_the_mask_and_the_figures_are_scipys(tmp_path, capsys):
    volume, source, mask = spots((41, 50, 70)), tmp_path / "in.zarr", tmp_path / "mask.zarr"
    zarr.create_array(source, data=volume, chunks=(16, 20, 32))
    main([str(source), str(mask), "--memory-limit", "2MiB", "--sigma", "1", "--threshold", "9000", "--check"])
    expected, printed = scipy.ndimage.gaussian_filter(volume.astype(float), 1), capsys.readouterr().out
    assert np.array_equal(zarr.open_array(mask)[...], expected > 9000) and (expected > 9000).any()
    assert f"from {expected.min():.1f} to {expected.max():.1f}, mean {expected.mean():.1f}" in printed
    assert f"{(expected > 9000).sum():,} of {volume.size:,}" in printed and "checked" in printed
    with pytest.raises(SystemExit, match="exists"):
        main([str(source), str(mask)])


def test_a_bad_input_leaves_no_mask(tmp_path):
    zarr.create_array(tmp_path / "floats", data=np.zeros((4, 4, 4)))
    zarr.create_array(tmp_path / "damaged", data=spots((4, 4, 4)))
    (tmp_path / "damaged/c/0/0/0").write_bytes(b"not a chunk")
    for name, message in [
        ("absent", "absent"),
        ("floats", "float64.*not a uint16"),
        ("damaged", "read source"),
    ]:
        with pytest.raises(SystemExit, match=f"error: .*{message}"):
            main([str(tmp_path / name), str(tmp_path / "mask")])
        assert not (tmp_path / "mask").exists()
