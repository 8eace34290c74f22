"""Text-dependent calibration, which applies when an enrollment repeats the same handwritten signature."""

import numpy as np

from stillme.collectors.readers.parquet import read_parquet_table
from stillme.models.core.dataset import FORGERY, Dataset
from stillme.models.evaluation.metrics import compute_cllr
from stillme.models.evaluation.report import concatenate_items, embed_items, flatten_sessions
from stillme.models.pen import MODALITY
from stillme.models.scoring.bundle import read_bundle
from stillme.models.scoring.dvector import is_text_dependent
from stillme.models.scoring.model import Model


def read_first_subjects(data_directory, dataset_name, subject_count):
    subjects = read_parquet_table(data_directory / "pen" / f"{dataset_name}.parquet", "pen")
    return Dataset(dataset_name, dict(list(subjects.items())[:subject_count]))


def test_cllr_against_skilled_forgeries_is_below_one(data):
    model, dataset = Model(read_bundle("pen")), read_first_subjects(data, "svc2004_task2", 40)
    genuine_items = embed_items(MODALITY, dataset, model)
    forged_items = embed_items(MODALITY, dataset, model, FORGERY)
    llrs, is_target = [], []
    for name, (enrollment_session, test_session) in genuine_items.items():
        signatures = model.verifier.prepare_signatures([concatenate_items(enrollment_session[:5])])
        for items, is_genuine in ((test_session, True), (flatten_sessions(forged_items[name]), False)):
            probes = list(filter(None, items))
            llrs += model.verifier.compute_llrs(signatures, probes)[0].tolist()
            is_target += [is_genuine] * len(probes)
    assert compute_cllr(np.array(llrs), np.array(is_target)) < 1


def test_lines_of_free_text_are_not_classified_as_text_dependent(data):
    dataset = read_first_subjects(data, "iam_ondb", 12)
    items_by_subject = embed_items(MODALITY, dataset, Model(read_bundle("pen")))
    text_dependent_subjects = [
        name
        for name, sessions in items_by_subject.items()
        if is_text_dependent(concatenate_items(flatten_sessions(sessions)[:6]))
    ]
    assert text_dependent_subjects == []
