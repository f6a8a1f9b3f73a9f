"""Which files are images, and which of GDAL's drivers may open each. This needs no rasterio.

Other drivers are never tried, since some of them follow a local file to a server.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

GEOTIFF_SUFFIXES = (".tif", ".tiff")
_DRIVERS = {
    **dict.fromkeys(GEOTIFF_SUFFIXES, "GTiff"),
    **dict.fromkeys((".jpg", ".jpeg"), "JPEG"),
    **{".jp2": "JP2OpenJPEG", ".png": "PNG", ".img": "HFA", ".sdat": "SAGA", ".vrt": "VRT"},
}
# Bare numbers, which a .hdr file beside them describes.
_RAW_SUFFIXES = ("", ".img", ".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".flt", ".envi")
# What lies beside the bands of a scene.
_SIDECAR = re.compile(
    r".*\.(hdr|xml|aux|ovr|msk|prj|tfw|tifw|wld|j2w|pgw|jgw|rrd|rpb|imd|sta|stx|enp|sgrd|mgrd|qml|dbf|cpg|txt|json)",
    re.IGNORECASE,
)
# A Path makes one slash of the two after a scheme.
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+:/|/vsi[a-z0-9_]+[/?]", re.IGNORECASE)


def drivers_of(path: Path) -> list[str]:
    """It is empty for a file that is no image."""
    suffix = path.suffix.lower()
    headers = (f"{stem}.{end}" for stem in (path.stem, path.name) for end in ("hdr", "HDR"))
    raw = suffix in _RAW_SUFFIXES and path.is_file() and any(path.with_name(name).is_file() for name in headers)
    return ([_DRIVERS[suffix]] if suffix in _DRIVERS else []) + ["ENVI", "EHdr"] * raw


def is_image(path: Path) -> bool:
    return path.suffix.lower() == ".hdr" or bool(drivers_of(path))


def is_sidecar(path: Path) -> bool:
    return bool(_SIDECAR.fullmatch(path.name))


def data_file(path: Path) -> Path:
    """The file of numbers that a .hdr describes; any other path as it is."""
    if path.suffix.lower() != ".hdr" or not path.is_file():
        return path
    names = (path.stem + spelled for suffix in _RAW_SUFFIXES for spelled in (suffix, suffix.upper()))
    if (found := next(filter(Path.is_file, map(path.with_name, names)), None)) is None:
        raise ValueError(f"{path} is a header, and its data are not beside it, as {path.stem}.img or the like")
    return found


def refuse_remote(text: str, is_layer: bool = False) -> None:
    """Raise for the address of an image, as any layer's is. An address may hold a secret, so it is not shown."""
    name = re.split(r"[?#]", text)[0].rpartition("/")[2]
    named = Path(name).suffix.lower() in (*_DRIVERS, ".hdr", ".bsq", ".bil", ".bip")
    if _REMOTE.match(text) and (named or is_layer):
        raise ValueError(
            f"{name if named else 'an image'} is not a local file, as images must be: copy it here, or mount its store"
        )


def virtual_sources(path: Path, band: int | None = None) -> list[Path]:
    """The files of a VRT, or of one band. They are found before GDAL sees it, since GDAL would fetch remote ones."""
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not a VRT: {error}") from None
    for number, element in enumerate(root.findall("VRTRasterBand"), 1):
        if band not in (None, number):
            root.remove(element)
    sources = []
    for element in root.iter():
        if element.tag.rpartition("}")[2].lower() in ("sourcefilename", "sourcedataset"):
            relative = {key.lower(): value for key, value in element.attrib.items()}.get("relativetovrt", "0") != "0"
            if _REMOTE.match(text := element.text or ""):
                raise ValueError("it is made of images that are not local files: copy them here, or mount their store")
            sources.append(path.resolve().parent / text if relative else Path(text))
    return list(dict.fromkeys(sources))
