"""The built-in steps, one to a file, and their names."""

from fedrobust.aggregation.rules.arc import ARC
from fedrobust.aggregation.rules.auto import Auto
from fedrobust.aggregation.rules.balance import Balance
from fedrobust.aggregation.rules.bucketing import Bucketing
from fedrobust.aggregation.rules.bulyan import Bulyan
from fedrobust.aggregation.rules.caf import CAF
from fedrobust.aggregation.rules.centred_clipping import CentredClipping
from fedrobust.aggregation.rules.clipped_gossip import ClippedGossip
from fedrobust.aggregation.rules.cs_plus import CSPlus
from fedrobust.aggregation.rules.dnc import DnC
from fedrobust.aggregation.rules.even import Even
from fedrobust.aggregation.rules.fedadam import FedAdam
from fedrobust.aggregation.rules.flame import FLAME
from fedrobust.aggregation.rules.fltrust import FLTrust
from fedrobust.aggregation.rules.foolsgold import FoolsGold
from fedrobust.aggregation.rules.freqfed import FreqFed
from fedrobust.aggregation.rules.geomedian import GeoMedian
from fedrobust.aggregation.rules.krum import Krum, MultiKrum
from fedrobust.aggregation.rules.mda import MDA
from fedrobust.aggregation.rules.meamed import MeaMed
from fedrobust.aggregation.rules.mean import Mean
from fedrobust.aggregation.rules.median import Median
from fedrobust.aggregation.rules.nnm import NNM
from fedrobust.aggregation.rules.norm_clipping import NormClipping
from fedrobust.aggregation.rules.server_momentum import ServerMomentum
from fedrobust.aggregation.rules.smea import SMEA
from fedrobust.aggregation.rules.trimmed_mean import TrimmedMean
from fedrobust.registry import Registry

RULES = Registry(
    "rule",
    {
        "arc": ARC,
        "auto": Auto,
        "balance": Balance,
        "bucketing": Bucketing,
        "bulyan": Bulyan,
        "caf": CAF,
        "centred_clipping": CentredClipping,
        "clipped_gossip": ClippedGossip,
        "cs_plus": CSPlus,
        "dnc": DnC,
        "even": Even,
        "fedadam": FedAdam,
        "flame": FLAME,
        "fltrust": FLTrust,
        "foolsgold": FoolsGold,
        "freqfed": FreqFed,
        "geomedian": GeoMedian,
        "krum": Krum,
        "mda": MDA,
        "meamed": MeaMed,
        "mean": Mean,
        "median": Median,
        "multikrum": MultiKrum,
        "nnm": NNM,
        "norm_clipping": NormClipping,
        "server_momentum": ServerMomentum,
        "smea": SMEA,
        "trimmed_mean": TrimmedMean,
    },
)

__all__ = [
    "ARC",
    "CAF",
    "FLAME",
    "MDA",
    "NNM",
    "SMEA",
    "Auto",
    "Balance",
    "Bucketing",
    "Bulyan",
    "CSPlus",
    "CentredClipping",
    "ClippedGossip",
    "DnC",
    "Even",
    "FLTrust",
    "FedAdam",
    "FoolsGold",
    "FreqFed",
    "GeoMedian",
    "Krum",
    "MeaMed",
    "Mean",
    "Median",
    "MultiKrum",
    "NormClipping",
    "ServerMomentum",
    "TrimmedMean",
]
