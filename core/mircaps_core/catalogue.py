"""Plain facts about the paper's 13 sources and its release. Licences are the owners', not the paper's Table 15."""

from dataclasses import dataclass
from typing import NamedTuple

from mircaps_core.licences import UNKNOWN

RELEASE_RECORD = "20418601"

NON_COMMERCIAL = "LicenseRef-Non-Commercial-Research"
VIRAT_AGREEMENT = "LicenseRef-VIRAT-Agreement"


class PaperCounts(NamedTuple):
    """A row of the paper's Table 1. Its `# Annotations` counts label files, so it equals `images`."""

    images: int
    captions: int
    region_captions: int
    metadata: int = 0


NOT_IN_PAPER = PaperCounts(0, 0, 0)


@dataclass(frozen=True)
class SourceFacts:
    name: str
    # Under `datasets/`, as in the paper.
    folder: str
    title: str
    makers: str
    homepage: str
    citation: str
    # The SPDX id of the images; `unknown` where none is stated, or where it differs image by image.
    licence: str
    terms: str
    # Left out for a source that the paper lacks.
    paper: PaperCounts = NOT_IN_PAPER
    domain: str = "general"
    # One of the five whose images and labels the paper does not redistribute.
    restricted: bool = False
    # Images from a simulator, not a camera.
    synthetic: bool = False

    @property
    def released(self) -> bool:
        """Whether the release has its images."""
        return self.paper != NOT_IN_PAPER and not self.restricted

    @property
    def needs_consent(self) -> bool:
        """Whether a user must accept `terms` before getting the images."""
        return self.restricted or self.licence == NON_COMMERCIAL


_SOURCES = (
    SourceFacts(
        name="fgvc_aircraft",
        folder="1_FGVC_Aircraft",
        title="FGVC-Aircraft",
        makers="Maji et al.",
        homepage="https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/",
        citation="S. Maji, E. Rahtu, J. Kannala, M. Blaschko and A. Vedaldi. Fine-Grained Visual Classification of "
        "Aircraft. arXiv:1306.5151, 2013.",
        licence=NON_COMMERCIAL,
        terms="For non-commercial research only. The photographers keep the copyright. The owner asks that the "
        "20-pixel copyright strip at the bottom of each image be kept from models.",
        paper=PaperCounts(10_000, 70_000, 69_723, 6_668),
        restricted=True,
    ),
    SourceFacts(
        name="dfire",
        folder="2_DFire",
        title="D-Fire",
        makers="GAIA, solutions on demand",
        homepage="https://github.com/gaiasd/DFireDataset",
        citation="P. V. A. B. de Venâncio, T. M. Rezende, A. C. Lisboa and A. V. Barbosa. Fire Detection based on a "
        "Two-Dimensional Convolutional Neural Network and Temporal Analysis. LA-CCI, 2021.",
        licence="CC0-1.0",
        terms="CC0 1.0 on the collection. Its makers say that they hold no copyright in the images, and those named "
        "PublicDataset* are reported to stay under their first providers' terms.",
        paper=PaperCounts(21_527, 149_323, 185_753),
    ),
    SourceFacts(
        name="dfs_fire_smoke",
        folder="3_DFS_Fire_Smoke",
        title="DFS Fire and Smoke",
        makers="Wu et al.",
        homepage="https://github.com/siyuanwu/DFS-FIRE-SMOKE-Dataset",
        citation="S. Wu, X. Zhang, R. Liu and B. Li. A dataset for fire and smoke object detection. Multimedia Tools "
        "and Applications, 2022.",
        licence=UNKNOWN,
        terms="The owner states no licence, so no right to share the images is given. The Roboflow copy says "
        '"Public Domain", but nothing shows that its uploader owns them.',
        paper=PaperCounts(8_735, 61_135, 131_925),
        restricted=True,
    ),
    SourceFacts(
        name="crowdhuman",
        folder="4_CrowdHuman",
        title="CrowdHuman",
        makers="Shao et al.",
        homepage="https://www.crowdhuman.org/download.html",
        citation="S. Shao, Z. Zhao, B. Li, T. Xiao, G. Yu, X. Zhang and J. Sun. CrowdHuman: A Benchmark for Detecting "
        "Human in a Crowd. arXiv:1805.00123, 2018.",
        licence=NON_COMMERCIAL,
        terms="For non-commercial research and education only. The images may not be redistributed.",
        paper=PaperCounts(20_396, 135_549, 248_768),
        restricted=True,
    ),
    SourceFacts(
        name="od_virat_tiny",
        folder="5_OD_VIRAT_Tiny",
        title="OD-VIRAT-Tiny",
        makers="Ullah et al.",
        homepage="https://github.com/hayatkhan8660-maker/OD-VIRAT",
        citation="H. Ullah, A. Khan and A. Munir. OD-VIRAT: A Large-Scale Benchmark for Object Detection in Realistic "
        "Surveillance Environments. arXiv:2507.12396, 2025.",
        licence=VIRAT_AGREEMENT,
        terms="Its repository states no terms for the data. The footage is VIRAT Ground 2.0, whose agreement is "
        "reported to bind each user and to bar passing it to anyone who has not accepted it: "
        "https://viratdata.org/resources/VIRAT-Video-Data-Set-Protection-Agreement-1-4-11.pdf",
        paper=PaperCounts(19_860, 139_018, 159_211),
        domain="cctv",
        restricted=True,
    ),
    SourceFacts(
        name="forest_fire",
        folder="6_Forest_Fire",
        title="Forest Fire",
        makers="the authors of Mendeley Data fcsjwd9gr6",
        homepage="https://data.mendeley.com/datasets/fcsjwd9gr6/1",
        citation="Forest Fire dataset, version 1. Mendeley Data, fcsjwd9gr6.",
        licence="CC-BY-4.0",
        terms="CC BY 4.0, according to the MIRCaps paper; not confirmed at the source.",
        paper=PaperCounts(1_690, 11_830, 27_411),
    ),
    SourceFacts(
        name="cq_fire_smoke",
        folder="7_CQ_Fire_Smoke",
        title="CQUniversity Fire and Smoke",
        makers="CQUniversity",
        homepage="https://acquire.cqu.edu.au/articles/dataset/"
        "Annotated_Fire_-Smoke_Image_Dataset_for_fire_detection_Using_YOLO_/28747046",
        citation="Annotated Fire-Smoke Image Dataset for fire detection Using YOLO. CQUniversity, Figshare 28747046.",
        licence="CC-BY-4.0",
        terms='CC BY 4.0 on the record, although the data.yaml inside says "Private". Some file names suggest stock '
        "photos, game screenshots and images of the other fire sources.",
        paper=PaperCounts(4_954, 34_678, 77_473),
    ),
    SourceFacts(
        name="cub",
        folder="8_CALTECH_Bird",
        title="CUB-200-2011",
        makers="Wah et al.",
        homepage="https://www.vision.caltech.edu/datasets/cub_200_2011/",
        citation="C. Wah, S. Branson, P. Welinder, P. Perona and S. Belongie. The Caltech-UCSD Birds-200-2011 Dataset. "
        "Technical report CNS-TR-2011-001, California Institute of Technology, 2011.",
        licence=NON_COMMERCIAL,
        terms="Its makers do not own the images, and limit them to non-commercial research and education.",
        paper=PaperCounts(11_787, 82_509, 82_463, 11_787),
    ),
    SourceFacts(
        name="vehicle_orientation",
        folder="9_VEHICLE_Orientation",
        title="Vehicle Orientation",
        makers="Kumar et al.",
        homepage="https://github.com/sekilab/VehicleOrientationDataset",
        citation="A. Kumar, T. Kashiyama, H. Maeda and Y. Sekimoto. Citywide reconstruction of cross-sectional traffic "
        "flow from moving camera videos. IEEE Big Data, 2021.",
        licence="MIT",
        terms="MIT, the licence of its repository. The images are the 2022 challenge set, from a driving simulator.",
        paper=PaperCounts(12_940, 90_580, 238_834),
        synthetic=True,
    ),
    SourceFacts(
        name="coco2014",
        folder="10_MS_COCO_2014",
        title="MS COCO 2014",
        makers="the COCO Consortium",
        homepage="https://cocodataset.org/",
        citation="T.-Y. Lin et al. Microsoft COCO: Common Objects in Context. ECCV, 2014.",
        licence=UNKNOWN,
        terms="CC BY 4.0 covers the annotations only. Each image has its own Flickr licence, and most of those are "
        "non-commercial.",
        paper=PaperCounts(12_583, 88_081, 199_088),
    ),
    SourceFacts(
        name="mcships",
        folder="11_MC_Ships",
        title="McShips",
        makers="Zheng and Zhang",
        homepage="https://github.com/ZhengYitong2333/Mcships",
        citation="Y. Zheng and S. Zhang. Mcships: A Large-Scale Ship Dataset For Detection And Fine-Grained "
        "Categorization In The Wild. ICME, 2020.",
        licence=UNKNOWN,
        terms="The owner asks for a citation and states no licence, so no right to share the images is given.",
        paper=PaperCounts(7_879, 55_153, 55_153, 78_171),
        restricted=True,
    ),
    SourceFacts(
        name="ppe",
        folder="12_PPE",
        title="Personal Protective Equipment",
        makers="the authors of Mendeley Data zkzghjvpn2",
        homepage="https://data.mendeley.com/datasets/zkzghjvpn2/6",
        citation="Personal Protective Equipment (PPE) dataset, version 6. Mendeley Data, zkzghjvpn2.",
        licence="CC-BY-4.0",
        terms="CC BY 4.0. Most of its images are reported to come from other datasets.",
        paper=PaperCounts(2_286, 16_002, 26_604),
    ),
    SourceFacts(
        name="hardhat_vest",
        folder="13_HardHat_Vest",
        title="HardHat-Vest",
        makers="muhammetzahitaydn on Kaggle",
        homepage="https://www.kaggle.com/datasets/muhammetzahitaydn/hardhat-vest-dataset-v3",
        citation="HardHat-Vest Dataset v3. Kaggle, muhammetzahitaydn/hardhat-vest-dataset-v3.",
        licence="CC0-1.0",
        terms="CC0, according to the MIRCaps paper. One user of the dataset records CC BY 4.0, so give credit.",
        paper=PaperCounts(6_727, 47_089, 216_840),
    ),
)

# In the paper's order. A folder's source is one of these only if its manifest entry has the kind `paper`.
CATALOGUE = {facts.name: facts for facts in _SOURCES}
# Any other is fetched only by name, from its own host, and has no captions in the release.
IN_PAPER = [facts.name for facts in _SOURCES if facts.paper != NOT_IN_PAPER]

TABLE_1_TOTAL = PaperCounts(*map(sum, zip(*(facts.paper for facts in _SOURCES), strict=True)))
# The abstract's figures, which are higher than Table 1's.
ABSTRACT_TOTAL = TABLE_1_TOTAL._replace(captions=981_947, region_captions=1_742_264)
ABSTRACT_BOXES = 1_391_779
